"""Saves without being asked: every so often, and once ahead of the job's end. It has a thread of its own."""

from __future__ import annotations

import math
import shlex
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
from ezpz_nb.session.snapshots.lineage import Lineage
from ezpz_nb.snapshot import folders
from ezpz_nb.system.shell import this_notebook

AUTOSAVE, JOB_END = "autosave", "job end"
_KEPT = 2
_TICK_SECONDS = 1.0
_RETRY_SECONDS = 15.0
_LEAST_MARGIN_SECONDS = 120.0  # a logged step may be a minute away, and a scheduler may end a job early
_BYTES_A_SECOND = 100e6  # for one host: a shared file system on a bad day


def margin(state: ClusterState) -> float:
    """How long before the job's end to save. The ranks' memory bounds the size of their variables."""
    by_host = Counter[str]()
    for member in state.members.values():
        by_host[member.host] += member.vitals.memory + member.vitals.device_memory
    return _LEAST_MARGIN_SECONDS + max(by_host.values(), default=0) / _BYTES_A_SECOND


def mention_unasked(output: Output) -> None:
    """At a start: point to work that an earlier cluster of this notebook has left."""
    found = folders.latest_of(this_notebook(), folders.listed())
    if found and found.reason != "save":
        path = shlex.quote(folders.shown(found.path))
        why = "ahead of its job's end" if found.reason == JOB_END else "without being asked"
        output.write(
            f"An earlier cluster saved {found.describe()} {why}: "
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
        due, retry_at = self._lineage.times.get(AUTOSAVE, self._began) + self._interval, 0.0
        while (state := self._ranks.state).phase == "running":
            time.sleep(min(_TICK_SECONDS, self._interval))
            end = state.job_end if self._final and state.job_end else math.inf
            # In a short job, the margin must leave time to do something worth saving.
            final = time.time() >= max(end - margin(state), (self._began + end) / 2)
            reason, began = JOB_END if final else AUTOSAVE, time.time()
            if began < (retry_at if final else due):
                continue
            try:
                if self._try(reason):
                    due, self._final = time.time() + self._interval, self._final and not final
            except Exception as error:  # whatever it was, the next save may succeed
                if self._is_overtaken(state):
                    continue
                cause = (
                    error if isinstance(error, (EzpzError, OSError)) else f"{type(error).__name__}: {error}"
                )
                self._warn(f"The {reason}'s snapshot was not taken, and will be tried again. {cause}")
                due = time.time() + self._interval
                retry_at = time.time() + min(_RETRY_SECONDS, max(_TICK_SECONDS, (end - time.time()) / 8))

    def _is_overtaken(self, before: ClusterState) -> bool:
        """Whether the ranks were stopped, or their cell failed, while they were being saved."""
        state = self._ranks.state
        return state.phase != "running" or state.faulted_in == state.last_cell != before.faulted_in

    def _try(self, reason: str) -> bool:
        """Return whether a snapshot was taken."""
        ranks, began = self._ranks, time.time()
        state = ranks.state
        # A broken cluster's snapshot would push out a whole one, but it is better than none at the job's end.
        if reason == AUTOSAVE and (state.dead or state.stuck or state.damage or state.lost_collectives):
            return False
        if not state.in_cell and state.activity == self._lineage.saved_at:
            return False
        if state.in_cell and not self._all_log():
            return False
        patience = exchange.STEP_SECONDS + 3 * (time.time() - began)
        with exchange.alone(ranks):
            self._save(reason, patience)
        return True

    def _save(self, reason: str, patience: float) -> None:
        snapshot, notes = self._lineage.take(self._ranks, reason, None, None, patience)
        own = [each for each in folders.listed() if each.reason == AUTOSAVE and self._is_own(each)]
        latest_whole = [each for each in own if not each.lost_tensors][-1:]
        for old in own[:-_KEPT]:
            if old not in latest_whole:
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
