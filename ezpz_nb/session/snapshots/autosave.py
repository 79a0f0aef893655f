"""Takes snapshots automatically, on a thread of its own: at intervals, and once ahead of the job's end."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.coordinator import Coordinator
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.ranks.state import ClusterState
from ezpz_nb.session.snapshots.cluster_snapshots import ClusterSnapshots, restore_command
from ezpz_nb.snapshot import folders
from ezpz_nb.system.shell import this_notebook

AUTOSAVE = "autosave"
JOB_END = "job end"
_AUTOSAVES_TO_RETAIN = 2
_TICK_SECONDS = 1.0
_RETRY_SECONDS = 15.0
_LEAST_MARGIN_SECONDS = 120.0  # a logged step may be a minute away, and a scheduler may end a job early
_BYTES_A_SECOND = 100e6  # what one host can write to a busy shared file system


def margin(state: ClusterState) -> float:
    """How long before the job's end to save. The ranks' memory bounds the size of their variables."""
    by_host = Counter[str]()
    for member in state.members.values():
        by_host[member.host] += member.vitals.memory + member.vitals.device_memory
    return _LEAST_MARGIN_SECONDS + max(by_host.values(), default=0) / _BYTES_A_SECOND


def mention_earlier_snapshot(output: Output) -> None:
    """At a start, point to a snapshot that an earlier cluster of this notebook took automatically."""
    found = folders.latest_of(this_notebook(), folders.listed())
    if found and found.reason != "save":
        why = "ahead of its job's end" if found.reason == JOB_END else "automatically"
        how = f"{restore_command(found)} brings it back"
        if found.can_go_on_with(None):
            how += ", and %ezpz_resume also goes on with its cell"
        output.write(f"An earlier cluster saved {found.describe()} {why}: {how}.\n")


class Autosaver:
    def __init__(
        self, coordinator: Coordinator, snapshots: ClusterSnapshots, settings: Settings, output: Output
    ) -> None:
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        self._snapshots = snapshots
        self._interval = 60 * settings.autosave if settings.autosave else math.inf
        self._needs_final_save = settings.final_save and JOB_END not in snapshots.times
        self._started_at = snapshots.times["start"]
        self._output = output
        self._notice = Notice(output)
        self._warnings: set[str] = set()  # those that have been shown

    def start(self) -> None:
        if self._interval < math.inf or self._needs_final_save:
            threading.Thread(target=self._run, name="autosave", daemon=True).start()

    def _run(self) -> None:
        autosave_at = self._snapshots.times.get(AUTOSAVE, self._started_at) + self._interval
        retry_final_at = 0.0
        while (state := self._ranks.state).phase == "running":
            time.sleep(min(_TICK_SECONDS, self._interval))
            job_end = state.job_end if self._needs_final_save and state.job_end else math.inf
            # In a short job, the margin must leave time to do something worth saving.
            halfway = (self._started_at + job_end) / 2
            if time.time() >= max(job_end - margin(state), halfway):
                reason = JOB_END
                due_at = retry_final_at
            else:
                reason = AUTOSAVE
                due_at = autosave_at
            if time.time() < due_at:
                continue
            try:
                if self._save_if_possible(reason):
                    autosave_at = time.time() + self._interval
                    if reason == JOB_END:
                        self._needs_final_save = False
            except Exception as error:  # whatever it was, the next save may succeed
                if self._has_stopped_or_failed_since(state):
                    continue
                is_expected = isinstance(error, (EzpzError, OSError))
                cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
                self._warn(f"The {reason}'s snapshot was not taken, and will be tried again. {cause}")
                now = time.time()
                autosave_at = now + self._interval
                # Tries come more often as the job's end nears.
                retry_final_at = now + min(_RETRY_SECONDS, max(_TICK_SECONDS, (job_end - now) / 8))

    def _has_stopped_or_failed_since(self, before: ClusterState) -> bool:
        state = self._ranks.state
        has_new_fault = state.faulted_in == state.last_cell and state.faulted_in != before.faulted_in
        return state.phase != "running" or has_new_fault

    def _save_if_possible(self, reason: str) -> bool:
        """Return whether a snapshot was taken."""
        state = self._ranks.state
        began = time.time()
        # A broken cluster's snapshot would push out a whole one, but it is better than none at the job's end.
        is_broken = state.dead or state.stuck or state.pending_repair or state.lost_collectives
        if is_broken and reason == AUTOSAVE:
            return False
        if not state.in_cell and state.activity == self._snapshots.saved_activity:
            return False
        if state.in_cell and not self._wait_for_a_place_to_hold():
            return False
        seconds_per_step = time.time() - began
        with exchange.alone(self._ranks):
            self._save(reason, patience=exchange.STEP_SECONDS + 3 * seconds_per_step)
        return True

    def _save(self, reason: str, patience: float) -> None:
        snapshot, notes = self._snapshots.take(self._ranks, reason, None, None, patience)
        self._remove_old_autosaves()
        self._ranks.owner.post(lambda: self._notice.show(f"Autosaved: {snapshot.describe()}."))
        if reason == JOB_END:
            self._warn(f"The job ends soon, so the variables were saved to {snapshot.describe()}.")
        if notes:
            self._warn("\n".join(notes))

    def _remove_old_autosaves(self) -> None:
        """The latest one that has all tensors stays, however old it is."""
        name = self._snapshots.name
        own = [each for each in folders.listed() if each.reason == AUTOSAVE and each.cluster == name]
        whole = [each for each in own if not each.lost_tensors]
        latest_whole = whole[-1] if whole else None
        for old in own[:-_AUTOSAVES_TO_RETAIN]:
            if old is not latest_whole:
                old.remove()

    def _wait_for_a_place_to_hold(self) -> bool:
        """Return True once each of the cell's ranks is in a loop, or trains or logs in a library's.

        Return False if the cell ends first. To hold only some ranks would stall the others in a collective.
        """
        ranks = self._ranks
        cell = ranks.state.last_cell
        first_progress: dict[int, int] = {}
        while (state := ranks.state).in_cell and state.last_cell == cell and state.phase == "running":
            answers = ranks.owner.run(ranks.poll(state.running, requests.SendProgress(), _TICK_SECONDS))
            progress = {rank: answer["position"] for rank, answer in answers.items()}
            first_progress = first_progress or progress
            moving = {rank for rank in progress if progress[rank] > first_progress.get(rank, math.inf)}
            if moving and moving.issuperset(state.running) and state.faulted_in != cell:
                return True
            time.sleep(min(0.2, self._interval))
        return False

    def _warn(self, text: str) -> None:
        """Say it once, under the cell that is running, or else under the start."""
        if text in self._warnings:
            return
        self._warnings.add(text)
        self._ranks.log.add("cluster", text)
        cell = self._coordinator.active
        output = cell.output if cell else self._output
        self._ranks.owner.post(lambda: output.write(f"{text}\n", "stderr"))
