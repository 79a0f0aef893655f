"""Sends cells to the ranks of one launch, one at a time. It runs on the owner's thread."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import CellError, EzpzError, RankDied, UsageError
from ezpz_nb.protocol.ranks import check_rank, format_ranks, name_ranks, parse_ranks
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.session.execution.cell import Cell, CellResult
from ezpz_nb.session.execution.following import Environment
from ezpz_nb.session.execution.running import RunningCell
from ezpz_nb.session.faults import error_report, repair
from ezpz_nb.session.output.target import Output
from ezpz_nb.session.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.session.ranks.state import CellRun, PendingRepair


def choose_ranks(ranks: Ranks, wanted: str | Iterable[int] | None) -> tuple[int, ...]:
    """Return the ranks meant, if all of them can take work."""
    state = ranks.state
    if isinstance(wanted, str):
        chosen = parse_ranks(wanted, state.size)
    else:
        chosen = tuple(sorted(set(range(state.size) if wanted is None else wanted)))
        for rank in chosen:
            check_rank(rank, state.size)
    if not chosen:
        raise UsageError("No ranks were chosen: name at least one.")
    if dead := [rank for rank in chosen if rank in state.dead]:
        lines = [*error_report.describe_deaths(ranks, dead), error_report.advise_after_death(ranks)]
        raise RankDied("\n".join(lines), tuple(dead))
    if stuck := [rank for rank in chosen if rank in state.stuck]:
        raise UsageError(
            f"Still stuck in an earlier cell: {name_ranks(stuck)}. %ezpz_cluster stacks shows where, and "
            "%ezpz_cluster restart --keep-variables replaces all ranks."
        )
    return chosen


def _is_unfinished(reply: HelloReply) -> bool:
    """Whether a rank's latest cell still runs, has not been shown to its end, or awaits a repair."""
    return reply["busy"] or reply["unseen"] or (reply["failed"] and reply["unrepaired"])


class Coordinator:
    """Only the owner's thread calls its methods. Other threads may read its attributes."""

    def __init__(self, ranks: Ranks, profile: Any = None) -> None:
        self.ranks = ranks
        self.profile = profile  # of the latest cell that was profiled
        self.failed_rank: int | None = None
        self.latest: RunningCell | None = None
        self._environment = Environment(os.environ)

    @property
    def active(self) -> Cell | None:
        latest = self.latest
        return latest.cell if latest and latest.cell.outcome is None else None

    @property
    def changed_variables(self) -> Mapping[str, str | None]:
        """The environment variables that the notebook has set or removed since the ranks started."""
        return self._environment.changes

    async def submit(self, cell: Cell) -> None:
        """Begin a cell, or refuse it. This returns once the cell is sent, so that a push finds it running."""
        ranks = self.ranks
        if ranks.state.phase != "running":
            raise UsageError("The cluster was stopped before this cell began: start it again.")
        if ranks.state.in_cell:
            raise UsageError("A background cell is running: end it with %ezpz_cluster wait or interrupt.")
        chosen = choose_ranks(ranks, cell.ranks)
        ranks.change.cell_accepted(is_new=True, background=cell.background)
        number = ranks.state.last_cell
        listed = format_ranks(chosen)
        traces = f"outputs/profiles/{time.strftime('%Y-%m-%d-%H%M%S')}-{number}"
        run = requests.Run(
            number,
            listed,
            cell.runs_prefix,
            cell.source,
            cell.number or number,
            cell.cwd,
            cell.path,
            cell.profile,
            traces,
        )
        if note := self._environment.update(cell.environment):
            cell.output.write(f"{note}\n", "stderr")
        ranks.change.cell_named(CellRun(cell.run, cell.source, listed, cell.snapshot_before), cell.goes_on)
        run.run = cell.run
        run.goes_on = cell.goes_on
        run.is_kept = cell.is_kept
        run.timeout = cell.timeout
        run.find_nan = cell.find_nan
        run.environment = self._environment.changes
        run.autoreload = cell.autoreload

        def send() -> None:
            where = " in the background" if cell.background else ""
            ranks.log.add("cell", f"began In[{run.number}]{where}", chosen)
            if 0 not in chosen:  # it gathers the metrics even of a cell that it does not run
                ranks.tell([0], requests.BeginMetrics(number, listed, cell.runs_prefix))
            ranks.tell(set(ranks.state.alive) - set(chosen), requests.NoteCell(number, cell.source))
            run.awaits_repair = ranks.state.pending_repair is not None or bool(ranks.state.dead)
            ranks.tell(chosen, run)

        running = self._begin(cell, chosen, send)
        await ranks.until(lambda: running.sent or cell.outcome, UNTIL_STOPPED)

    def take_over(self, cell: Cell, replies: Mapping[int, HelloReply]) -> bool:
        """Go on from where an earlier kernel left off. Return whether `cell` now follows its last cell.

        `replies` are the ranks' answers to `Hello`.
        """
        ranks = self.ranks
        ranks.change.ranks_answered(replies)
        # Every variable that this kernel has set since its own start is new to the ranks.
        self._environment = Environment(psutil.Process().environ())
        last, alive = ranks.state.last_cell, ranks.state.alive
        stuck = {rank: each["ran"] for rank, each in replies.items() if each["busy"] and each["ran"] < last}
        for rank in set(alive) - set(replies):  # it has not answered, so its cell is not known
            stuck[rank] = 0
        ranks.change.ranks_stuck({rank: number for rank, number in stuck.items() if rank in alive})
        if ranks.state.recovers and (stuck or any(each["unrepaired"] for each in replies.values())):
            ranks.log.add("recovery", "the earlier kernel may have left a fault unrepaired")
            ranks.change.repair_needed(PendingRepair(None, True, alive))
        ranks.tell(alive, requests.Release())  # the earlier kernel may have ended during a save or a push
        if ranks.state.dead:  # the others may still be waiting for a dead rank
            ranks.tell(alive, requests.CloseGroups(None))
        in_last_cell = {rank: each for rank, each in replies.items() if each["ran"] == last}
        is_unfinished = any(map(_is_unfinished, in_last_cell.values()))
        if is_unfinished:
            self._follow_earlier_cell(cell, in_last_cell)
        ranks.tell(stuck, requests.RepeatEnd())  # a stuck rank may have finished since its reply
        return is_unfinished

    def _follow_earlier_cell(self, cell: Cell, replies: Mapping[int, HelloReply]) -> None:
        ranks = self.ranks
        chosen = tuple(replies)
        first = replies[min(chosen)]
        ranks.change.cell_accepted(is_new=False, background=True)
        ranks.log.add("cell", "following the earlier kernel's last cell", chosen)
        ranks.change.cell_named(CellRun(first["run"], "", format_ranks(chosen), None), goes_on=False)
        cell.is_kept = True
        cell.run = first["run"]
        cell.timeout = first["timeout"]
        running = self._begin(cell, chosen, lambda: ranks.tell(chosen, requests.Resume()), repair_first=False)
        running.resume(first["elapsed"])

    def accepted(self, cell: Cell | None) -> RunningCell | None:
        """Return the run of `cell`, if that is the latest cell that was accepted."""
        latest = self.latest
        return latest if latest and latest.cell is cell else None

    def interrupt(self, cell: Cell | None, unattended: bool = False) -> bool:
        """Press Stop on `cell`, if it still runs. Return whether it was ever accepted."""
        if running := self.accepted(cell):
            running.stop("Stopped.", unattended)
        return bool(running)

    def answer(self, cell: Cell, key: str, text: str | None) -> None:
        if running := self.accepted(cell):
            running.prompter.settle(key, text)

    async def repair(self, output: Output) -> None:
        """Finish the recovery that had to wait for a stuck or silent rank."""
        state = self.ranks.state
        notes = []
        if state.returned:
            self.ranks.change.returns_told()
            notes.append(
                f"{name_ranks(state.returned).capitalize()} fell silent and came back. A cell that was "
                "running then may be half done there, and later cells and pushes were missed."
            )
            if not state.recovers:
                notes.append(repair.NOT_RECOVERED)
        notes += await repair.repair_if_due(self.ranks)
        for note in notes:
            output.write(f"{note}\n", "stderr")

    async def leave(self) -> None:
        """Show the output that is held back, and leave the rest of the cell to the next kernel."""
        if self.latest and self.active:
            await self.latest.leave()

    async def shut_down(self) -> None:
        """Give the cell a moment to end, and idle ranks another to close their files."""
        ranks = self.ranks
        self.interrupt(self.active)
        await ranks.until(lambda: not ranks.state.in_cell, 2.0)
        ranks.change.stopped()
        await ranks.poll(set(ranks.state.free) - ranks.state.running, requests.Exit(), 3.0)

    def _begin(
        self, cell: Cell, chosen: tuple[int, ...], send: Callable[[], None], repair_first: bool = True
    ) -> RunningCell:
        running = RunningCell(self.ranks, cell, chosen)
        self.latest = running
        self.ranks.owner.start(self._run_to_end(running, send, repair_first))
        return running

    async def _run_to_end(self, running: RunningCell, send: Callable[[], None], repair_first: bool) -> None:
        ranks, cell = self.ranks, running.cell
        outcome: CellResult | Exception
        try:
            if repair_first:
                await self.repair(cell.output)
            outcome = await running.run(send)
            ranks.log.add("cell", "ended well")
        except Exception as error:
            outcome = error
            report = error if isinstance(error, EzpzError) else traceback.format_exc()
            ranks.log.add("fault", f"the cell ended with {type(error).__name__}:\n{report}")
            ranks.change.ranks_stuck(dict.fromkeys(ranks.state.running, ranks.state.last_cell))
        self.profile = running.profile or self.profile
        if isinstance(outcome, CellError) and outcome.ename and outcome.ranks:
            self.failed_rank = outcome.ranks[0]
        try:
            if isinstance(outcome, Exception) and ranks.state.background and not cell.awaits_restart:
                cell.output.write(f"{getattr(outcome, 'report', None) or outcome}\n", "stderr")
        finally:
            ranks.change.cell_ended()
            ranks.inbox.clear()
            ranks.wake()
            cell.outcome = outcome
            cell.prompts.put(None)
