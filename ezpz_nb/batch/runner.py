"""Runs a submitted notebook in its job, and keeps the output notebook up to date."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from typing import Any

import nbformat
from nbclient.exceptions import CellExecutionError, DeadKernelError

from ezpz_nb.batch import journal, notebook_file
from ezpz_nb.batch.chain import Turn
from ezpz_nb.batch.client import Client
from ezpz_nb.batch.job_cluster import NOTE, RESTORED
from ezpz_nb.batch.parameters import tags_of
from ezpz_nb.batch.submission import Outcome
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot import folders
from ezpz_nb.views.text import plain

_KERNEL = "__import__('importlib').import_module('ezpz_nb.batch.kernel')"
_WRITE_SECONDS = 2.0
_SIGNAL_SECONDS = 3.0  # a scheduler may end the ranks just before it tells this process
_LONGEST_SOCKET_FOLDER = 60
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def run(turn: Turn) -> None:
    points = journal.resume_points(turn.submission)
    if turn.begin(points[-1].snapshot if points else None):
        folders.remove_unfinished(turn.submission.snapshots)  # the earlier jobs are over
        parent = None if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp"
        with tempfile.TemporaryDirectory(prefix="ezpz-nb-", dir=parent) as sockets:
            asyncio.run(_Runner(turn, points[-1] if points else None, sockets).run())


class _Runner:
    def __init__(self, turn: Turn, point: journal.ResumePoint | None, sockets: str) -> None:
        self._turn, self._submission = turn, turn.submission
        self._client = Client(notebook_file.read(self._submission.copy), sockets, self._note)
        self._cells = list(self._client.nb.cells)
        # Messages and the journal know a cell by the number in its prompt.
        running = [index for index, cell in enumerate(self._cells) if _runs(cell, self._client)]
        self._numbers = {index: number for number, index in enumerate(running, 1)}
        # Cells with calls that the snapshot holds show what they showed then.
        earlier = notebook_file.executed(self._submission).cells if point else []
        self._earlier = {
            running[n - 1]: earlier[running[n - 1]] for n in (point.replayed_cells if point else ())
        }
        self._state = f"{turn.job} is starting."
        self._outcome: tuple[Outcome, str] | None = None  # known before the last snapshot is taken
        self._last_error: Any = None  # of a background cell that nothing waited for
        self._write_seconds, self._problem = 0.0, ""
        if turn.earlier and not point:
            self._note("No snapshot had been taken, so the notebook runs from its top.")

    async def run(self) -> None:
        work, writer = asyncio.ensure_future(self._execute()), asyncio.ensure_future(self._keep_writing())
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        waiting = asyncio.ensure_future(signalled.wait())
        await asyncio.wait([work, waiting], return_when=asyncio.FIRST_COMPLETED)
        writer.cancel()
        if self._outcome:
            self._turn.end(*self._outcome)
        elif work.done() and not signalled.is_set():
            self._turn.end("failed", f"{self._turn.job} could not run the notebook: {work.exception()}")
        else:
            self._turn.cut_off()
        self._state = self._turn.leg.message
        self._write()
        if self._problem and self._turn.leg.outcome == "finished":
            self._turn.end(
                "failed", f"The notebook ran to its end, but its output is behind. {self._problem}"
            )
        if (manager := self._client.km) and manager.has_kernel:
            work.cancel()
            await manager.shutdown_kernel(now=not work.done())  # type: ignore[func-returns-value, misc]

    async def _execute(self) -> None:
        client, job, where = self._client, self._turn.job, "its start"
        await client.start({name: value for name, value in os.environ.items() if not name.startswith("JPY_")})
        await client.evaluate(f"{_KERNEL}.set_up({str(self._submission.folder)!r})")
        try:
            for index, number in self._numbers.items():
                where = f"cell {number} of {len(self._numbers)}"
                self._state, client.has_changed = f"{job} is running {where}.", True
                await client.evaluate(f"{_KERNEL}.begin_cell({number})")
                await client.async_execute_cell(self._cells[index], index)
                if self._submission.requeue and self._cells[index].outputs:
                    self._write()  # before a snapshot can make the next job skip the cell
            if self._earlier:
                where = "going on from its snapshot"
                await self._call("require_exact()")
            where = "a background cell"
            self._state, client.has_changed = f"{job} is waiting for {where}.", True
            await self._call("finish()")
        except CellExecutionError as error:
            print(_COLOUR.sub("", str(error)), flush=True)
            cause = plain(await client.evaluate(f"{_KERNEL}.describe_error()"), 600)
            if error.ename in ("RankDied", "StartError"):
                await asyncio.sleep(_SIGNAL_SECONDS)
            if error.ename == "RankDied" and not self._turn.is_last():
                self._outcome = "rank died", f"{job} lost a rank in {where}. {cause}"
                return
            self._outcome, has_failed = ("failed", f"{job} failed in {where}. {cause}"), True
        except DeadKernelError:
            await asyncio.sleep(_SIGNAL_SECONDS)
            self._outcome = "failed", f"{job} failed in {where}: the kernel died, perhaps for lack of memory."
            return
        else:
            self._outcome, has_failed = ("finished", f"{job} finished."), False
        self._state, client.has_changed = f"{job} has ended the notebook, and is saving a snapshot.", True
        with contextlib.suppress(CellExecutionError, DeadKernelError):
            await self._call(f"leave_snapshot({has_failed})")
            await self._call("stop()")  # the ranks' exit handlers may take longer than a shutdown waits

    async def _call(self, method: str) -> None:
        """Not silently, since the output of other cells is read only while one runs."""
        cells = self._client.nb.cells
        cells.append(cell := nbformat.v4.new_code_cell(f"%%local\n{_KERNEL}.cluster.{method}"))
        try:
            await self._client.async_execute_cell(cell, len(cells) - 1, store_history=False)
        except CellExecutionError:
            self._last_error = self._last_error or cell.outputs
            raise

    def _note(self, text: str) -> None:
        print(text, flush=True)
        if text not in self._turn.leg.notes:
            self._turn.leg.notes.append(text)

    async def _keep_writing(self) -> None:
        self._client.has_changed = True
        while True:
            self._submission.note(self._turn.leg)
            if self._client.has_changed:
                self._write()
            await asyncio.sleep(max(_WRITE_SECONDS, 20 * self._write_seconds))

    def _write(self) -> None:
        began, client = time.monotonic(), self._client
        client.has_changed = False
        client.set_widgets_metadata()
        cells = [self._shown(index, cell) for index, cell in enumerate(self._cells)]
        if self._last_error:
            tags = {"tags": [notebook_file.HEADING]}
            cells.append(nbformat.v4.new_code_cell("# At the end", outputs=self._last_error, metadata=tags))
        notebook = nbformat.NotebookNode({**client.nb, "cells": cells})
        try:
            notebook_file.publish(
                self._submission, notebook, self._state, [*self._turn.earlier, self._turn.leg]
            )
            self._problem = ""
        except UsageError as error:  # a full disk must not end the training
            if not self._problem:
                print(error, file=sys.stderr, flush=True)
            self._problem, client.has_changed = str(error), True
        self._write_seconds = time.monotonic() - began

    def _shown(self, index: int, cell: Any) -> Any:
        if not (earlier := self._earlier.get(index)):
            return cell
        old, new = earlier.outputs, cell.outputs
        had_ended = "shell.execute_reply" in earlier.metadata.get("execution", {})
        if not had_ended or any(each.get("metadata", {}).get(NOTE) == RESTORED for each in new):
            has_chart = any(map(_is_chart, new))  # which has the earlier rows too
            old = [
                each for each in old if not (has_chart and _is_chart(each)) and each.output_type != "error"
            ]
        else:
            cell = nbformat.NotebookNode({**cell, "metadata": earlier.metadata})
            has_error = any(each.output_type == "error" for each in old)
            new = [
                each
                for each in new
                if (_is_note(each) and each not in old) or (each.output_type == "error" and not has_error)
            ]
        count = cell.execution_count or earlier.execution_count
        return nbformat.NotebookNode({**cell, "outputs": [*old, *new], "execution_count": count})


def _runs(cell: Any, client: Client) -> bool:
    return (
        cell.cell_type == "code"
        and bool(cell.source.strip())
        and client.skip_cells_with_tag not in tags_of(cell)
    )


def _is_note(output: Any) -> bool:
    return bool(output.get("metadata", {}).get(NOTE))


def _is_chart(output: Any) -> bool:
    return str(output.get("data", {}).get("text/html", "")).startswith("<ezpz-dashboard")
