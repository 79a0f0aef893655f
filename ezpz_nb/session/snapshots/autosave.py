"""Takes snapshots on a thread of its own while the ranks go on: at intervals, and ahead of the job's end."""

from __future__ import annotations

import math
import threading
import time

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.coordinator import Coordinator
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.ranks.state import ClusterState
from ezpz_nb.session.snapshots import schedule
from ezpz_nb.session.snapshots.cluster_snapshots import ClusterSnapshots, restore_command
from ezpz_nb.session.snapshots.saving import TooLarge
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import AUTOSAVE, JOB_END, LAST_SAVE

_TICK_SECONDS = 1.0
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 15.0
_DEVICE_LIBRARY_BYTES = 2 << 30  # of host memory, which a device's libraries take as they are first used
_OCCASIONS = {JOB_END: "ahead of its job's end", LAST_SAVE: "just before it ended"}


def mention_earlier_snapshot(snapshots: ClusterSnapshots, output: Output) -> None:
    """At a start, point to a snapshot that an earlier cluster of this notebook took automatically."""
    found = folders.latest_of(snapshots.notebook, snapshots.listed())
    if found and found.reason != "save":
        why = _OCCASIONS.get(found.reason, "automatically")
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
        self._settings = settings
        self._output = output
        self._notice = Notice(output)
        self._said: set[str] = set()
        self._started_at = snapshots.times["start"]
        self._memory_at_start = max(each.vitals.memory for each in self._ranks.state.members.values())
        self._unsaved_since: float | None = None  # when training was first seen that no snapshot has
        self._warnings_met = self._ranks.state.warnings
        self._retry_at = {AUTOSAVE: 0.0, JOB_END: 0.0}
        self._failures = 0  # in a row

    def start(self) -> None:
        if self._settings.autosave != 0 or self._settings.final_save:
            threading.Thread(target=self._run, name="autosave", daemon=True).start()

    def _run(self) -> None:
        while (state := self._ranks.state).phase == "running":
            due = {JOB_END: self._job_end_save_at(state), AUTOSAVE: self._autosave_at(state)}
            due = {reason: max(when, self._retry_at[reason]) for reason, when in due.items()}
            reason = next((reason for reason, when in due.items() if when <= time.time()), None)
            if reason is None or state.is_ending:
                wait = _TICK_SECONDS if reason else min(due.values()) - time.time()
                time.sleep(min(_TICK_SECONDS, max(wait, 0)))
            elif not self._try_to_save(reason, state):
                time.sleep(min(_TICK_SECONDS, 60 * (self._settings.autosave or 1)))

    # When

    def _cost(self, state: ClusterState) -> schedule.Cost:
        if self._snapshots.cost and state.snapshot:
            return self._snapshots.cost
        vitals = [each.vitals for each in state.members.values()]
        on_device = max(each.device_memory for each in vitals)
        on_host = max(each.memory for each in vitals) - self._memory_at_start
        on_host -= _DEVICE_LIBRARY_BYTES if on_device else 0
        return schedule.Cost.guess(on_device + max(0, on_host))

    def _job_end_save_at(self, state: ClusterState) -> float:
        if not self._settings.final_save:
            return math.inf
        if state.warnings > self._warnings_met:
            return 0.0
        if not state.job_end:
            return math.inf
        margin = schedule.margin(self._cost(state), is_measured=bool(self._snapshots.cost and state.snapshot))
        # In a short job, the margin must leave time to do something worth saving.
        due = max(state.job_end - margin, (self._started_at + state.job_end) / 2)
        # If the last such save has shown that its margin was far too wide, another is due.
        saved_at = self._snapshots.times.get(JOB_END)
        return due if saved_at is None or saved_at < due - margin else math.inf

    def _autosave_at(self, state: ClusterState) -> float:
        snapshots, minutes = self._snapshots, self._settings.autosave
        if minutes is not None:
            return snapshots.times.get(AUTOSAVE, self._started_at) + 60 * minutes if minutes else math.inf
        if not snapshots.has_unsaved_work(state):
            self._unsaved_since = None
        elif self._unsaved_since is None:
            self._unsaved_since = time.time()
        cost, latest = self._cost(state), state.snapshot
        cell = self._coordinator.active
        is_profiled = bool(cell and cell.profile)  # an early save would distort the profile
        if latest is None or snapshots.cost is None:
            delay = schedule.interval(cost, None) if is_profiled else schedule.first_delay(cost)
            return self._unsaved_since + delay if self._unsaved_since else math.inf
        if not state.work and not self._unsaved_since and latest.step is None:
            return math.inf
        usual = latest.time + schedule.interval(cost, self._time_without_death())
        # After a death, a cell can go on only from a snapshot that was taken in it.
        is_of_this_cell = state.cell_run and (latest.cut_off or {}).get("run") == state.cell_run.run
        if not self._unsaved_since or is_profiled or (state.in_cell and is_of_this_cell):
            return usual
        early = self._unsaved_since + schedule.EARLIEST_SAVE
        return min(usual, max(early, latest.time + schedule.shortest_interval(cost)))

    def _time_without_death(self) -> float | None:
        """To ask for restarts is to expect deaths."""
        since = self._snapshots.restarts.died_at or (
            self._started_at if self._settings.max_restarts else None
        )
        return time.time() - since if since else None

    # How

    def _try_to_save(self, reason: str, state: ClusterState) -> bool:
        """Return whether a snapshot was taken."""
        try:
            is_saved = self._save_if_possible(reason)
        except Exception as error:  # whatever it was, the next save may succeed
            if not self._has_stopped_or_failed_since(state):
                self._note_failure(reason, error)
            return False
        if is_saved:
            self._failures = 0
            self._unsaved_since = None
            self._ranks.owner.post(lambda: self._ranks.change.autosave_failed(""))
        if reason == JOB_END and (is_saved or not state.in_cell):
            self._warnings_met = state.warnings
        return is_saved

    def _note_failure(self, reason: str, error: Exception) -> None:
        is_expected = isinstance(error, (EzpzError, OSError))
        cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
        if isinstance(error, TooLarge):
            text = f"Autosave is skipped. {cause} Make room, or save elsewhere with %ezpz_cluster save PATH."
            self._say_once(text, key="too large")
        else:
            text = f"The {reason}'s snapshot was not taken, and will be tried again. {cause}"
            self._say_once(text)
        self._ranks.owner.post(lambda: self._ranks.change.autosave_failed(cause))
        self._failures += 1
        now, minutes = time.time(), self._settings.autosave
        if reason == JOB_END:  # tries come more often as the job's end nears
            time_left = (self._ranks.state.job_end or math.inf) - now
            delay = min(_RETRY_SECONDS, max(_TICK_SECONDS, time_left / 8))
        else:
            usual = schedule.interval(self._cost(self._ranks.state), None)
            delay = 60 * minutes if minutes else min(usual, _RETRY_SECONDS * self._failures**2)
        self._retry_at[reason] = now + delay

    def _has_stopped_or_failed_since(self, before: ClusterState) -> bool:
        state = self._ranks.state
        has_new_fault = state.faulted_in == state.last_cell and state.faulted_in != before.faulted_in
        return state.phase != "running" or state.is_ending or has_new_fault or state.dead != before.dead

    def _save_if_possible(self, reason: str) -> bool:
        state = self._ranks.state
        began = time.time()
        # A broken cluster's snapshot would push out a whole one, but it is better than none at the job's end.
        if state.is_broken and reason == AUTOSAVE:
            return False
        if not state.in_cell and state.activity == self._snapshots.saved_activity:
            return False
        if state.in_cell and not self._wait_for_a_place_to_hold():
            return False
        patience = exchange.STEP_SECONDS + 3 * (time.time() - began)
        snapshot, notes = self._snapshots.take(self._ranks, reason, patience=patience, in_background=True)
        if self._settings.autosave:
            self._ranks.owner.post(lambda: self._notice.show(f"Autosaved: {snapshot.describe()}."))
        if reason == JOB_END:
            self._say_once(f"The job ends soon, so the variables were saved to {snapshot.describe()}.")
        # An ordinary notebook has open files and the like, and a restore names those.
        if notes and (self._settings.autosave or snapshot.lost_tensors):
            self._say_once("\n".join(["Autosave has left something out.", *notes]))
        return True

    def _wait_for_a_place_to_hold(self) -> bool:
        """Return True once each of the cell's ranks is in a loop, or trains or logs in a library's.

        Return False if the cell ends first. To hold only some ranks would stall the others in a collective.
        """
        ranks = self._ranks
        cell = ranks.state.last_cell
        first_progress: dict[int, int] = {}
        pause = _POLL_SECONDS
        while (state := ranks.state).in_cell and state.last_cell == cell and state.phase == "running":
            answers = ranks.owner.run(ranks.poll(state.running, requests.SendProgress(), _TICK_SECONDS))
            progress = {rank: answer["position"] for rank, answer in answers.items()}
            first_progress = {**progress, **first_progress}
            moving = {rank for rank in progress if progress[rank] > first_progress[rank]}
            if moving and moving.issuperset(state.running) and state.faulted_in != cell and not state.dead:
                return True
            time.sleep(pause)
            pause = min(1.2 * pause, _TICK_SECONDS)
        return False

    def _say_once(self, text: str, key: str = "") -> None:
        """Write under the cell that is running, or else under the start."""
        if (key or text) in self._said:
            return
        self._said.add(key or text)
        self._ranks.log.add("cluster", text)
        cell = self._coordinator.active
        output = cell.output if cell else self._output
        self._ranks.owner.post(lambda: output.write(f"{text}\n", "stderr"))
