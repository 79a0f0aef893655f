"""Saves the ranks' work when they are about to end, though the user has not asked for that.

That is when the head is closing, when ranks have got SIGTERM, and when they have been idle for too long.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time

from ezpz_nb.daemons import unfinished
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.session import stopping
from ezpz_nb.session.output.target import Notice, Output, current_output, divert_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.session import Session
from ezpz_nb.session.snapshots.cluster_snapshots import NO_ACTIVITY, restore_command
from ezpz_nb.session.snapshots.saving import ShardsGone
from ezpz_nb.snapshot.folders import LAST_SAVE, Snapshot
from ezpz_nb.system.lifetime import LAST_SAVE_SECONDS
from ezpz_nb.views.status import format_age

_TICK_SECONDS = 5.0
_HOLD_SECONDS = 5.0  # after this long the cell is stopped instead, and can go on from there just as well
_ANSWER_SECONDS = 2.0


def watch(session: Session) -> None:
    threading.Thread(target=_Watch(session).run, name="last save", daemon=True).start()


def end_soon(session: Session) -> None:
    """This process has been told to end. Return once the ranks have been saved."""
    ranks = session.ranks
    ranks.owner.call(lambda: ranks.change.closing_began("the job is ending"))
    _let_ranks_end(session, ranks)


def _let_ranks_end(session: Session, ranks: Ranks) -> None:
    with session.last_save_lock:
        if ranks.state.phase != "running" or ranks.state.is_saved_for_end:
            return
        try:
            _save_unsaved_work(session, ranks)
        finally:
            session.log.write()
            if ranks.state.closing:
                ClusterDir(ranks.transport.directory).drop_record()  # the head waits for this
            ranks.owner.run(ranks.terminate())


def _save_unsaved_work(session: Session, ranks: Ranks) -> None:
    ranks.owner.run(ranks.poll(ranks.state.alive, requests.SendVitals(), _ANSWER_SECONDS))
    if not session.settings.saves_last or not session.snapshots.has_unsaved_work(ranks.state):
        return
    try:
        snapshot, notes = _save(session, ranks)
    except (EzpzError, OSError) as error:
        text = f"The ranks are about to end, and the last save failed. {error}"
        if session.is_caretaker:
            unfinished.note_failure(ClusterDir(ranks.transport.directory), str(error))
    else:
        lines = [f"The ranks are about to end, so they were saved to {snapshot.describe()}."]
        text = "\n".join([*lines, *(notes if snapshot.lost_tensors else ())])
    ranks.log.add("cluster", text)
    latest = session.coordinator.latest
    output = latest.cell.output if latest else current_output()
    ranks.owner.call(lambda: output.write(f"{text}\n", "stderr"))


def _save(session: Session, ranks: Ranks) -> tuple[Snapshot, list[str]]:
    cost = session.snapshots.cost
    deadline = time.time() + max(LAST_SAVE_SECONDS, 3 * cost.duration if cost else 0)
    notice = Notice(_Progress(ClusterDir(ranks.transport.directory), deadline))
    notice.show("Holding the ranks.")
    state = ranks.state
    if state.in_cell and state.faulted_in != state.last_cell and not state.dead:
        with contextlib.suppress(EzpzError):
            return session.snapshots.take(ranks, LAST_SAVE, None, notice, _HOLD_SECONDS)
    stopping.end_cell(session)
    if not ranks.state.in_cell:
        ranks.owner.run(session.coordinator.repair(current_output()))
    return session.snapshots.take(ranks, LAST_SAVE, None, notice, _HOLD_SECONDS)


class _Progress(Output):
    """A kernel that starts meanwhile shows this text."""

    def __init__(self, folder: ClusterDir, deadline: float) -> None:
        self._folder = folder
        self._deadline = deadline

    def write(self, text: str, stream: str = "stdout") -> None:
        self._folder.note_progress(text.strip(), self._deadline)


class _Watch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ranks = session.ranks
        self._output = current_output()
        self._idle_seconds = 60 * session.settings.idle_timeout
        self._refused_at = 0.0

    def run(self) -> None:
        divert_output(self._output)
        ranks = self._ranks
        while ranks.state.phase == "running":
            if ranks.state.is_ending:
                _let_ranks_end(self._session, ranks)
            elif self._is_idle_for_too_long():
                self._end_idle_ranks()
            ranks.alarm.wait(min(_TICK_SECONDS, self._idle_seconds / 4 or _TICK_SECONDS))
            ranks.alarm.clear()

    def _is_idle_for_too_long(self) -> bool:
        seconds = min(self._session.idle_seconds, time.time() - self._refused_at)
        return 0 < self._idle_seconds <= seconds

    def _end_idle_ranks(self) -> None:
        session, ranks = self._session, self._ranks
        idle = f"The ranks had been idle for {format_age(session.idle_seconds)}"
        try:
            snapshot = self._save_idle_ranks()
        except (EzpzError, OSError) as error:
            self._refused_at = time.time()
            self._say(f"{idle}, but go on, because they could not be saved. {error}")
            return
        with session.life_cycle_lock:
            if session.ranks is not ranks or not self._is_idle_for_too_long():
                return
            saved = (
                f" After a new start, {restore_command(snapshot)} brings their variables back."
                if snapshot
                else ""
            )
            session.why_stopped = f"{idle}, so --idle-timeout has stopped them.{saved}"
            self._say(session.why_stopped)
            if session.is_caretaker:  # it would be ended with the ranks, so the head has to do it
                session.log.write()
                ClusterDir(ranks.transport.directory).drop_record()
                os.kill(os.getppid(), signal.SIGTERM)
            else:
                stopping.stop(session)

    def _save_idle_ranks(self) -> Snapshot | None:
        snapshots, state = self._session.snapshots, self._ranks.state
        if state.activity == NO_ACTIVITY:
            return None
        snapshot = state.snapshot
        if snapshot is None or snapshots.saved_activity != state.activity or snapshot.lost_tensors:
            try:
                snapshot, notes = snapshots.take(self._session.repaired_ranks(), LAST_SAVE)
            except ShardsGone:  # the survivors could only go back to the latest snapshot anyway
                if snapshot or not state.alive:
                    return snapshot
                raise
            if snapshot.lost_tensors:
                raise EzpzError("\n".join(notes))
        return snapshot

    def _say(self, text: str) -> None:
        self._ranks.log.add("cluster", text)
        self._ranks.owner.call(lambda: self._output.write(f"{text}\n", "stderr"))
