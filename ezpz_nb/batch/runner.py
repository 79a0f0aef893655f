"""Runs a submitted notebook in its job, and writes the output notebook as it goes."""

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

from ezpz_nb.batch import journal, notebook_file, notes
from ezpz_nb.batch.chain import ThisJob
from ezpz_nb.batch.client import Client
from ezpz_nb.batch.parameters import tags_of
from ezpz_nb.batch.submission import JobOutcome
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot import folders
from ezpz_nb.system.lifetime import LAST_SAVE_SECONDS
from ezpz_nb.views.text import plain

_KERNEL = "__import__('importlib').import_module('ezpz_nb.batch.kernel')"
_WRITE_SECONDS = 2.0
_SIGNAL_SECONDS = 3.0  # a scheduler may end the ranks just before it tells this process
_LONGEST_SOCKET_FOLDER = 60
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def run(this_job: ThisJob) -> None:
    points = journal.resume_points(this_job.submission)
    point = points[-1] if points else None
    if not this_job.begin(point.snapshot if point else None):
        return
    folders.remove_unfinished(this_job.submission.snapshots)  # the earlier jobs are over
    parent = None if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ezpz-nb-", dir=parent) as sockets:
        asyncio.run(_Runner(this_job, point, sockets).run())


class _Runner:
    def __init__(self, this_job: ThisJob, point: journal.ResumePoint | None, sockets: str) -> None:
        self._this_job = this_job
        self._submission = this_job.submission
        self._client = Client(notebook_file.read(self._submission.copy), sockets, self._note)
        self._cells = list(self._client.nb.cells)
        # Messages and the journal know a cell by the number in its prompt, and nbclient by its index.
        indices = [index for index, cell in enumerate(self._cells) if _runs(cell, self._client)]
        self._numbers = {index: number for number, index in enumerate(indices, 1)}
        self._earlier: dict[int, Any] = {}  # the cells with calls that the snapshot holds, as they were then
        if point:
            executed = notebook_file.executed(self._submission).cells
            for number in point.replayed_cells:
                index = indices[number - 1]
                self._earlier[index] = executed[index]
        self._state = f"{this_job.job} is starting."
        self._outcome: tuple[JobOutcome, str] | None = None  # known before the last snapshot is taken
        self._last_error: Any = None  # of a background cell that nothing waited for
        self._write_seconds = 0.0
        self._write_error = ""  # why the output notebook is behind
        if this_job.earlier and not point:
            self._note("No snapshot had been taken, so the notebook runs from its top.")

    async def run(self) -> None:
        work = asyncio.ensure_future(self._execute())
        writer = asyncio.ensure_future(self._write_regularly())
        signalled = asyncio.Event()

        def on_signal(number: int) -> None:
            self._this_job.note_time_limit(number)
            signalled.set()

        time_limit_signals = self._this_job.job.scheduler.time_limit_signals
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *time_limit_signals):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        waiting = asyncio.ensure_future(signalled.wait())
        await asyncio.wait([work, waiting], return_when=asyncio.FIRST_COMPLETED)
        writer.cancel()
        if self._outcome:
            self._this_job.end(*self._outcome)
        elif work.done() and not signalled.is_set():
            self._this_job.end(
                "failed", f"{self._this_job.job} could not run the notebook: {work.exception()}"
            )
        else:
            self._this_job.cut_off()
        self._state = self._this_job.record.message
        self._write()
        if self._write_error and self._this_job.record.outcome == "finished":
            self._this_job.end(
                "failed", f"The notebook ran to its end, but its output is behind. {self._write_error}"
            )
        manager = self._client.km
        if manager and manager.has_kernel:
            work.cancel()
            if signalled.is_set() and not self._outcome:
                await self._wait_for_last_save(manager)
            await manager.shutdown_kernel(now=not work.done())  # type: ignore[func-returns-value, misc]

    async def _wait_for_last_save(self, manager: Any) -> None:
        """The kernel takes it on this signal, and then exits."""
        await manager.signal_kernel(signal.SIGTERM)
        deadline = time.monotonic() + LAST_SAVE_SECONDS
        while await manager.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def _execute(self) -> None:
        client = self._client
        job = self._this_job.job
        where = "its start"
        await client.start({name: value for name, value in os.environ.items() if not name.startswith("JPY_")})
        await client.evaluate(f"{_KERNEL}.set_up({str(self._submission.folder)!r})")
        try:
            for index, number in self._numbers.items():
                where = f"cell {number} of {len(self._numbers)}"
                self._set_state(f"{job} is running {where}.")
                await client.evaluate(f"{_KERNEL}.begin_cell({number})")
                await client.async_execute_cell(self._cells[index], index)
                if self._submission.requeue and self._cells[index].outputs:
                    self._write()  # before a snapshot can make the next job skip the cell
            if self._earlier:
                where = "going on from its snapshot"
                await self._call("job.require_exact()")
            where = "a background cell"
            self._set_state(f"{job} is waiting for {where}.")
            await self._call("job.finish()")
        except CellExecutionError as error:
            print(_COLOUR.sub("", str(error)), flush=True)
            cause = plain(await client.evaluate(f"{_KERNEL}.describe_error()"), 600)
            if error.ename in ("RankDied", "StartError"):
                await asyncio.sleep(_SIGNAL_SECONDS)
            if error.ename == "RankDied" and not self._this_job.is_last():
                self._outcome = "rank died", f"{job} lost a rank in {where}. {cause}"
                return
            self._outcome = "failed", f"{job} failed in {where}. {cause}"
            has_failed = True
        except DeadKernelError:
            await asyncio.sleep(_SIGNAL_SECONDS)
            self._outcome = "failed", f"{job} failed in {where}: the kernel died, perhaps for lack of memory."
            return
        else:
            self._outcome = "finished", f"{job} finished."
            has_failed = False
        self._set_state(f"{job} has ended the notebook, and is saving a snapshot.")
        with contextlib.suppress(CellExecutionError, DeadKernelError):
            await self._call(f"job.leave_snapshot({has_failed})")
            await self._call("stop()")  # the ranks' exit handlers may take longer than a shutdown waits

    def _set_state(self, state: str) -> None:
        self._state = state
        self._client.has_changed = True

    async def _call(self, code: str) -> None:
        """Call into `batch.kernel` as a cell, since nbclient reads background output only while one runs."""
        cell = nbformat.v4.new_code_cell(f"%%local\n{_KERNEL}.{code}")
        cells = self._client.nb.cells
        cells.append(cell)
        try:
            await self._client.async_execute_cell(cell, len(cells) - 1, store_history=False)
        except CellExecutionError:
            self._last_error = self._last_error or cell.outputs
            raise

    def _note(self, text: str) -> None:
        print(text, flush=True)
        if text not in self._this_job.record.notes:
            self._this_job.record.notes.append(text)

    async def _write_regularly(self) -> None:
        self._client.has_changed = True
        while True:
            self._submission.write_job_record(self._this_job.record)
            if self._client.has_changed:
                self._write()
            await asyncio.sleep(max(_WRITE_SECONDS, 20 * self._write_seconds))

    def _write(self) -> None:
        began = time.monotonic()
        client = self._client
        client.has_changed = False
        client.set_widgets_metadata()
        cells = [_merged(cell, self._earlier.get(index)) for index, cell in enumerate(self._cells)]
        if self._last_error:
            tags = {"tags": [notebook_file.HEADING]}
            cells.append(nbformat.v4.new_code_cell("# At the end", outputs=self._last_error, metadata=tags))
        notebook = nbformat.NotebookNode({**client.nb, "cells": cells})
        try:
            notebook_file.publish(
                self._submission, notebook, self._state, [*self._this_job.earlier, self._this_job.record]
            )
            self._write_error = ""
        except UsageError as error:  # a full disk must not end the training
            if not self._write_error:
                print(error, file=sys.stderr, flush=True)
            self._write_error = str(error)
            client.has_changed = True
        self._write_seconds = time.monotonic() - began


def _merged(cell: Any, earlier: Any) -> Any:
    """Return a cell with the output of its earlier run too, if it had one."""
    if not earlier:
        return cell
    old = earlier.outputs
    new = cell.outputs
    metadata = cell.metadata
    had_ended = "shell.execute_reply" in earlier.metadata.get("execution", {})
    was_restored_here = any(notes.kind_of(output) == notes.RESTORED for output in new)
    if had_ended and not was_restored_here:  # it was only replayed, so it adds just notes and a first error
        metadata = earlier.metadata
        had_error = any(map(_is_error, old))
        added = []
        for output in new:
            is_new_note = notes.kind_of(output) and output not in old
            if is_new_note or (_is_error(output) and not had_error):
                added.append(output)
        new = added
    else:
        old = [output for output in old if not _is_error(output)]
        if any(map(_is_chart, new)):  # the new chart has the earlier rows too
            old = [output for output in old if not _is_chart(output)]
    count = cell.execution_count or earlier.execution_count
    return nbformat.NotebookNode(
        {**cell, "metadata": metadata, "outputs": [*old, *new], "execution_count": count}
    )


def _runs(cell: Any, client: Client) -> bool:
    return (
        cell.cell_type == "code"
        and bool(cell.source.strip())
        and client.skip_cells_with_tag not in tags_of(cell)
    )


def _is_error(output: Any) -> bool:
    return output.output_type == "error"


def _is_chart(output: Any) -> bool:
    return str(output.get("data", {}).get("text/html", "")).startswith("<ezpz-dashboard")
