"""Saves without being asked: every so often, and once ahead of the job's end. It has a thread of its own."""

from __future__ import annotations

import math
import shlex
import threading
import time
from collections import Counter

from ezpz_nb.notebook.execution import exchange
from ezpz_nb.notebook.execution.coordinator import Coordinator
from ezpz_nb.notebook.output.target import Notice, Output
from ezpz_nb.notebook.ranks.settings import Settings
from ezpz_nb.notebook.ranks.state import ClusterState
from ezpz_nb.notebook.snapshots.lineage import Lineage
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.snapshot import folders

AUTOSAVE, JOB_END = "autosave", "job end"
_KEPT = 2
_TICK_SECONDS = 1.0
_LEAST_MARGIN_SECONDS = 120.0  # a logged step may be a minute away, and a scheduler may end a job early
_BYTES_A_SECOND = 100e6  # for one host: a shared file system on a bad day


def margin(state: ClusterState) -> float:
    """How long before the job's end to save. The ranks' memory bounds the size of their variables."""
    by_host = Counter[str]()
    for member in state.members.values():
        by_host[member.host] += member.vitals.memory + member.vitals.device_memory
    return _LEAST_MARGIN_SECONDS + max(by_host.values(), default=0) / _BYTES_A_SECOND


def mention_unasked(output: Output) -> None:
    """At a start: point to work that an earlier cluster has left in this folder."""
    found = folders.listed()
    if found and found[-1].reason != "save":
        path = shlex.quote(folders.shown(found[-1].path))
        why = "ahead of its job's end" if found[-1].reason == JOB_END else "without being asked"
        output.write(
            f"An earlier cluster saved {found[-1].describe()} {why}: "
            f"%ezpz_cluster restore {path} brings it back.\n"
        )


class Autosaver:
    def __init__(
        self, coordinator: Coordinator, lineage: Lineage, settings: Settings, output: Output
    ) -> None:
        self._coordinator, self._ranks, self._lineage = coordinator, coordinator.ranks, lineage
        self._interval = 60 * settings.autosave or math.inf
        self._final = settings.final_save and JOB_END not in lineage.times
        self._output, self._notice = output, Notice(output)
        self._began = lineage.times["start"]
        self._told: set[str] = set()
        if settings.autosave or settings.final_save:
            threading.Thread(target=self._run, name="autosave", daemon=True).start()

    def _run(self) -> None:
        due = self._lineage.times.get(AUTOSAVE, self._began) + self._interval
        while (state := self._ranks.state).phase == "running":
            time.sleep(min(_TICK_SECONDS, self._interval))
            end = state.job_end if self._final and state.job_end else math.inf
            # In a short job, the margin must leave time to do something worth saving.
            final = time.time() >= max(end - margin(state), (self._began + end) / 2)
            if (final or time.time() >= due) and self._try(JOB_END if final else AUTOSAVE):
                due, self._final = time.time() + self._interval, self._final and not final

    def _try(self, reason: str) -> bool:
        """Return whether there is no need to try again soon."""
        ranks, began = self._ranks, time.time()
        state = ranks.state
        # A broken cluster's snapshot would push out a whole one, but it is better than none at the job's end.
        if reason == AUTOSAVE and (state.dead or state.stuck or state.damage or state.lost_collectives):
            return False
        if not state.in_cell and state.activity == self._lineage.saved_at:
            return False
        try:
            if state.in_cell and not self._all_log():
                return False
            patience = exchange.STEP_SECONDS + 3 * (time.time() - began)
            with exchange.alone(ranks):
                self._save(reason, patience)
        except (EzpzError, OSError) as error:
            if (
                ranks.state.phase != "running"
                or ranks.state.faulted_in == ranks.state.last_cell != state.faulted_in
            ):
                return False
            self._warn(f"The {reason}'s snapshot was not taken. {error}")
        return True

    def _save(self, reason: str, patience: float) -> None:
        snapshot, notes = self._lineage.take(self._ranks, reason, None, None, patience)
        own = [each for each in folders.listed() if each.reason == AUTOSAVE and self._is_own(each)]
        for old in own[:-_KEPT]:
            old.remove()
        self._ranks.owner.post(lambda: self._notice.show(f"Saved unasked: {snapshot.describe()}."))
        if reason == JOB_END:
            self._warn(f"The job ends soon, so the variables were saved to {snapshot.describe()}.")
        if notes:
            self._warn("\n".join(notes))

    def _is_own(self, snapshot: folders.Snapshot) -> bool:
        return snapshot.cluster == self._lineage.name

    def _all_log(self) -> bool:
        """Wait until the cell ends, or each of its ranks has logged: holding some would stall the rest."""
        ranks, first, began = self._ranks, None, time.time()
        cell = ranks.state.last_cell
        while (state := ranks.state).in_cell and state.last_cell == cell and state.phase == "running":
            answers = ranks.owner.run(ranks.poll(state.running, requests.SendProgress(), _TICK_SECONDS))
            first = first or answers
            moved = {
                rank
                for rank in answers
                if rank in first and answers[rank]["position"] > first[rank]["position"]
            }
            if moved and moved >= state.running and state.faulted_in != cell:
                return True
            if time.time() - began > 2 * exchange.STEP_SECONDS:
                self._warn("A snapshot is due, and waits until every rank calls ezpz.log or this cell ends.")
            time.sleep(min(0.2, self._interval))
        return False

    def _warn(self, text: str) -> None:
        """Say it once, under the cell that is running, or else under the start."""
        if text not in self._told:
            self._told.add(text)
            self._ranks.log.add("cluster", text)
            cell = self._coordinator.active
            self._ranks.owner.post(
                lambda: (cell.output if cell else self._output).write(f"{text}\n", "stderr")
            )
