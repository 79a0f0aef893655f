"""`--max-restarts`: does what %ezpz_resume would after a rank's death, so that the cell goes on."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.session import resuming
from ezpz_nb.session.execution import waiting
from ezpz_nb.session.execution.cell import Cell
from ezpz_nb.session.faults import error_report
from ezpz_nb.session.output.target import divert_output, diverted_output
from ezpz_nb.session.ranks.client import UNTIL_STOPPED
from ezpz_nb.session.session import Session
from ezpz_nb.session.snapshots.cluster_snapshots import Restarts


def go_on_after_death(session: Session, cell: Cell, background: bool) -> Cell | None:
    """For a cell that has ended, return the one that goes on in its place. If none does, its outcome stands.

    Any number of threads may call this for one cell.
    """
    if not cell.awaits_restart:
        return cell.successor
    with session.life_cycle_lock:
        try:
            if cell.awaits_restart and session.coordinator.accepted(cell):
                with diverted_output(cell.output):
                    _restart(session, cell, background)
        finally:
            cell.may_restart = False
    return cell.successor


def watch_background_cell(session: Session) -> None:
    """Nobody may be waiting for it when a rank dies."""
    cell = session.background
    if cell and cell.may_restart and not cell.is_watched:
        cell.is_watched = True
        threading.Thread(target=_watch, args=(session, cell), name="restarts", daemon=True).start()


def _watch(session: Session, cell: Cell) -> None:
    divert_output(cell.output)
    ranks = session.ranks
    ranks.owner.run(ranks.until(lambda: cell.outcome, UNTIL_STOPPED))
    if go_on_after_death(session, cell, background=True):
        watch_background_cell(session)


def _restart(session: Session, cell: Cell, background: bool) -> None:
    error = cell.outcome
    assert isinstance(error, CellError)
    ranks, snapshots = session.ranks, session.snapshots
    state = ranks.state
    if refusal := _why_not(session, cell):
        _give_up(cell, error, refusal, background)
        return
    snapshot = state.snapshot_to_resume_from()
    assert snapshot
    count = _restarts_of(session, cell).count + 1
    snapshots.restarts = Restarts(cell.run, count, snapshot.files, time.time())
    causes = error_report.describe_deaths(ranks, list(state.dead)) or [str(error)]
    text = "\n".join([*causes, f"This is restart {count} of {session.settings.max_restarts} at most."])
    session.log.add("recovery", text)
    cell.output.write(f"{text}\n", "stderr")
    try:
        ready = resuming.prepare(session, None)
    except EzpzError as trouble:
        _give_up(cell, error, f"The restart failed. {trouble}", background)
        return
    successor = session.new_cell(background=background, **cell.details())
    successor.dashboard.continue_from(cell.dashboard)
    ready.apply_to(successor)
    if not ready.run:
        successor.snapshot_before = snapshot.files
        snapshots.restarts = replace(snapshots.restarts, run=successor.run)
    waiting.send(session.coordinator, successor)
    cell.reported = True
    cell.successor = successor
    if background:
        session.background = successor


def _restarts_of(session: Session, cell: Cell) -> Restarts:
    restarts = session.snapshots.restarts
    return restarts if restarts.run == cell.run else Restarts()


def _why_not(session: Session, cell: Cell) -> str:
    ranks = session.ranks
    state, restarts = ranks.state, _restarts_of(session, cell)
    snapshot = state.snapshot_to_resume_from()
    if state.phase != "running" or state.closing or ranks.transport.job_ending(len(state.dead)):
        return "The ranks are not restarted, because the cluster is ending."
    if restarts.count >= (session.settings.max_restarts or 0):
        return f"The ranks are not restarted, because --max-restarts {restarts.count} is used up."
    if snapshot is None:
        return "The ranks are not restarted, because the cell has no snapshot to go on from."
    if snapshot.files == restarts.resumed_from:
        return "The ranks are not restarted, because they have died twice with no new snapshot in between."
    return ""


def _give_up(cell: Cell, error: CellError, why: str, background: bool) -> None:
    error.args = (f"{why}\n{error}",)
    error.report = f"{why}\n{error.report or error}"
    if background:
        cell.output.write(f"{error.report}\n", "stderr")
