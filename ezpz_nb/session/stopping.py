"""Ends a session's ranks, or the cell that they are running."""

from __future__ import annotations

import atexit
import os
import time
from functools import partial

from ezpz_nb.session.metrics.dashboard import describe_problem
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.output.unattended import Unattended
from ezpz_nb.session.session import Session

_INTERRUPT_SECONDS = 30.0


def stop(session: Session) -> None:
    """End the ranks, and give back the job that was submitted for them."""
    try:
        end_ranks(session)
    finally:
        if message := session.nodes.release():
            session.log.add("cluster", message)
            current_output().write(f"{message}\n")


def end_ranks(session: Session) -> None:
    if not session.is_running:
        return
    coordinator = session.coordinator
    ranks = coordinator.ranks
    atexit.unregister(session.exit_handler)
    if cell := coordinator.active:
        cell.reported = True
    expect_end(session)
    try:
        session.flush_metrics()
        ranks.owner.run(coordinator.shut_down())
    finally:
        ranks.owner.post(ranks.change.stopped)
        ranks.transport.end()
        ranks.owner.call(ranks.disconnect)
    for file in session.runs.lose_unwritten():
        current_output().write(describe_problem(file), "stderr")


def expect_end(session: Session) -> None:
    """The ranks are about to be ended, so their cell must not report that its variables survive."""
    if cell := session.coordinator.active:
        cell.loses_variables = True


def interrupt_cell(session: Session) -> bool:
    """Interrupt the running cell without waiting, and return whether there was one."""
    coordinator = session.coordinator
    cell = coordinator.active
    if cell:
        cell.reported = True  # the outcome is written under that cell
        coordinator.ranks.owner.post(partial(coordinator.interrupt, cell, unattended=True))
    return cell is not None


def end_cell(session: Session) -> None:
    """Interrupt the running cell before a save. The wait is limited, as a stuck rank can be saved too."""
    ranks = session.ranks
    if interrupt_cell(session):
        ranks.owner.run(ranks.until(lambda: not ranks.state.in_cell, _INTERRUPT_SECONDS))


def _may_have_unsaved_work(session: Session) -> bool:
    session.status(refresh=not session.ranks.state.in_cell)
    state = session.ranks.state
    return state.phase == "running" and (state.in_cell or session.snapshots.has_unsaved_work(state))


def at_exit(session: Session, kernel_pid: int) -> None:
    if os.getpid() != kernel_pid:  # a forked child inherits the exit handlers
        return
    session.log.write()
    latest = session.coordinator.latest
    if not session.settings.keep:
        if session.settings.saves_last and _may_have_unsaved_work(session):
            return  # the head has a caretaker save it, which may take longer than a shutdown waits
        with session.life_cycle_lock:
            stop(session)
    elif latest and time.time() - (latest.cell.stopped_at or 0) < _INTERRUPT_SECONDS:
        # Jupyter interrupts a kernel before it restarts it. On a slow host that can be taken for Stop,
        # and the next kernel must then learn that the cell was stopped.
        Unattended(session.ranks.transport.directory).store_interrupt(latest.cell.outcome)
