"""%ezpz_resume: brings the ranks to a point from which a cut-off cell can go on, whatever has happened."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.ranks import group_ranks, name_ranks, parse_ranks
from ezpz_nb.protocol.replies import CutOffCell, Readiness
from ezpz_nb.session import life_cycle
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.cell import Cell
from ezpz_nb.session.output.target import Output, current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.session import Session
from ezpz_nb.session.snapshots.cluster_snapshots import restore_command, warn
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.views.status import format_age

_ANSWER_SECONDS = 10.0


@dataclass(frozen=True)
class Resumption:
    """What to run on the ranks, now that they are ready."""

    source: str
    ranks: str
    run: str = ""  # empty if the cell has to start from its beginning
    runs_prefix: str = ""

    def apply_to(self, cell: Cell) -> None:
        cell.source, cell.ranks = self.source, self.ranks
        if self.run:
            cell.run, cell.goes_on, cell.runs_prefix = self.run, True, self.runs_prefix


def prepare(session: Session, number: int | None) -> Resumption:
    """`number` is that of the cell to go on with, or None for the latest."""
    ranks = session.require_ranks()
    output = current_output()
    if ranks.state.in_cell:
        raise UsageError("A background cell is still running: there is nothing to resume.")
    state = ranks.state
    if state.dead or state.failed_devices:
        return _after_losing_ranks(session, output)
    if state.stuck or state.lost_collectives:
        cell = _choose(_list_cells(ranks)[0], number)
        if cell is None or cell["problem"]:
            return _after_losing_ranks(session, output)
        with session.life_cycle_lock:
            life_cycle.restart(session, None, keep_variables=True, take_back=False)
    cells, has_trained = _list_cells(session.repaired_ranks())
    if not cells and number is None:
        _restore_latest(session, has_trained, output)
    return _go_on(session, number, output)


def _list_cells(ranks: Ranks) -> tuple[list[CutOffCell], bool]:
    """Return the cells that were cut off, the latest last, and whether the ranks have trained at all."""
    replies = ranks.owner.run(ranks.poll(ranks.state.alive, requests.ListCutOff(), _ANSWER_SECONDS))
    by_run: dict[str, dict[int, CutOffCell]] = {}
    for rank, (own, _) in sorted(replies.items(), key=lambda reply: -len(reply[1][0])):
        for cell in own:
            by_run.setdefault(cell["run"], {})[rank] = cell
    cells = []
    for _, by_rank in sorted(by_run.items()):  # the name of a run begins with its time
        cell = max(by_rank.values(), key=lambda each: bool(each["problem"]))
        missing = [rank for rank in parse_ranks(cell["ranks"], ranks.state.size) if rank not in by_rank]
        if missing and not cell["problem"]:
            cell["problem"] = f"The place of {name_ranks(missing)} is lost."
        cells.append(cell)
    return cells, any(has_trained for _, has_trained in replies.values())


def _choose(cells: list[CutOffCell], number: int | None) -> CutOffCell | None:
    return next((each for each in reversed(cells) if number in (None, each["number"])), None)


def _go_on(session: Session, number: int | None, output: Output) -> Resumption:
    ranks = session.require_ranks()
    cells, _ = _list_cells(ranks)
    cell = _choose(cells, number)
    if cell is None:
        others = "".join(
            f" %ezpz_resume {each['number']} goes on with In[{each['number']}]." for each in cells
        )
        raise UsageError(f"There is nothing to resume: no such cell was cut off in a loop.{others}")
    if cell["problem"]:
        raise UsageError(
            f"In[{cell['number']}] cannot go on exactly. {cell['problem']}\n{way_on(ranks, cell['run'])}"
        )
    chosen = parse_ranks(cell["ranks"], ranks.state.size)
    with exchange.alone(ranks):
        ready = exchange.ask(ranks, chosen, requests.PrepareToResume(cell["run"]))
        if problems := [each["problem"] for each in ready.values() if each["problem"]]:
            raise UsageError(f"In[{cell['number']}] cannot go on as it is. {problems[0]}")
        _rewind_metrics(ranks, cell["run"], ready)
    output.write("".join(f"{line}\n" for line in _notes(ready)))
    prefix = next((each["runs_prefix"] for each in ready.values() if each["runs_prefix"]), "")
    return Resumption(cell["source"], cell["ranks"], cell["run"], prefix)


def _rewind_metrics(ranks: Ranks, run: str, ready: Mapping[int, Readiness]) -> None:
    rows = {str(rank): each["rows"] for rank, each in ready.items() if each["rows"]}
    if rows:
        asked = {int(rank): requests.RewindMetrics(run, {rank: own}) for rank, own in rows.items()}
        exchange.ask_each(ranks, {**asked, 0: requests.RewindMetrics(run, rows)})


def _notes(ready: Mapping[int, Readiness]) -> list[str]:
    lines = []
    for notes, who in group_ranks(ready, lambda each: tuple(each["notes"])).items():
        where = "" if len(who) == len(ready) else f"On {name_ranks(who)}: "
        lines += [f"{where}{note}" for note in notes]
    return lines[:8]


def way_on(ranks: Ranks, run: str) -> str:
    """Name the nearest way on for a cell that cannot go on in place."""
    snapshot = ranks.state.resumable_snapshot
    if snapshot and snapshot.can_go_on_with(run):
        return f"To go on from {snapshot.describe()}, run {restore_command(snapshot)} and then %ezpz_resume."
    return "Its variables are intact, so a loop that starts from their values can train on."


# From a snapshot


def _restore_latest(session: Session, has_trained: bool, output: Output) -> None:
    snapshots = session.snapshots
    nothing = "There is nothing to resume: no cell was cut off in a loop"
    if has_trained or snapshots.restored_files or not snapshots.listed():
        raise UsageError(f"{nothing}.")
    snapshot = snapshots.default_to_restore(is_asked_for=False, into=True)
    if snapshot.cluster == snapshots.name:
        raise UsageError(f"{nothing}.")
    if earlier := _earlier_resumable(snapshot, snapshots.listed()):
        warn(output, f"The cell cannot go on from {snapshot.describe()}, so it goes back to the one before.")
        snapshot = earlier
    if not snapshot.cut_off:
        raise UsageError(
            f"{nothing} when {snapshot.describe()} was taken. {restore_command(snapshot)} loads it."
        )
    _require_place_in(snapshot)
    snapshots.restore(session.ranks, snapshot, output)


def _earlier_resumable(latest: Snapshot, listed: list[Snapshot]) -> Snapshot | None:
    """A last save may have come in the middle of an update, or after a death."""
    if latest.can_go_on_with(None) or not (latest.cut_off or latest.stand_ins):
        return None
    run = latest.cut_off["run"] if latest.cut_off else None
    same = [each for each in listed if each.cluster == latest.cluster and each.can_go_on_with(run)]
    return same[-1] if same else None


def _require_place_in(snapshot: Snapshot) -> None:
    assert snapshot.cut_off
    if problem := snapshot.cut_off["problem"]:
        raise UsageError(
            f"In[{snapshot.cut_off['number']}] cannot go on exactly from {snapshot.describe()}. {problem}\n"
            f"{restore_command(snapshot)} brings back its variables."
        )


def _after_losing_ranks(session: Session, output: Output) -> Resumption:
    ranks = session.ranks
    state = ranks.state
    session.nodes.check(session.settings)  # this raises if the job has ended
    snapshot, latest, lost = state.snapshot_to_resume_from(), state.snapshot, state.lost_cell
    if snapshot is None:
        if latest and latest.cut_off and (not lost or latest.cut_off["run"] == lost.run):
            _require_place_in(latest)
        gone = {*state.dead, *state.failed_devices, *state.stuck} or range(state.size)
        raise UsageError(
            f"The cell cannot go on exactly: the place and the random state of {name_ranks(gone)} are "
            "lost, and no snapshot was taken during the cell. Nothing was changed. "
            "%ezpz_cluster restart --keep-variables "
            "keeps what the other ranks have."
        )
    snapshot.check_files()
    session.snapshots.restarts = replace(session.snapshots.restarts, died_at=time.time())
    if not lost or lost.activity != state.activity:
        _save_survivors(session, output)
    step = f" from step {lost.step}" if lost and lost.step is not None else ""
    age = format_age(time.time() - snapshot.time)
    warn(output, f"The ranks are replaced, and go back{step} to {snapshot.describe()}, taken {age} ago.")
    with session.life_cycle_lock:
        life_cycle.restart(session, None, keep_variables=False, take_back=False)
    session.snapshots.restore(session.ranks, snapshot, output)
    if lost and not snapshot.can_go_on_with(lost.run):
        output.write("That was just before the cell, so it starts from its beginning.\n")
        return Resumption(lost.source, lost.ranks)
    return _go_on(session, None, output)


def _save_survivors(session: Session, output: Output) -> None:
    """Cells have run since the fault, and going back would lose what they have made."""
    with contextlib.suppress(EzpzError):
        saved, _ = session.snapshots.take(session.ranks, "survivors")
        warn(output, f"What the ranks hold now is saved in {folders.shown(saved.path)}.")
