"""What the kernel knows of the ranks of one launch, and every way in which that can change."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ezpz_nb.protocol.events import Died, Event, Vitals
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.protocol.status import ClusterStatus, RankStatus, SnapshotStatus
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.views.status import format_age


@dataclass(frozen=True)
class Member:
    """One rank's process."""

    host: str
    pid: int
    device: str
    vitals: Vitals = Vitals(0, 0, stalled=False)


@dataclass(frozen=True)
class Silent(Died):
    """A rank's heartbeats have stopped. It counts as dead for as long as that lasts."""

    cause: str = (
        "no longer answers: it may be frozen, or its host or the network down. "
        "If it comes back, the cluster recovers"
    )


@dataclass(frozen=True)
class Beating(Event):
    """A rank's heartbeats have begun, or begun again."""


@dataclass(frozen=True)
class PendingRepair:
    """What needs repair after a fault."""

    closed: frozenset[str] | None  # process groups; None for all
    active: bool  # whether models may have changed
    ran: Collection[int]  # the ranks that ran the cell
    new_ranks: frozenset[int] = frozenset()  # new ranks in place of dead ones, whose state may be older


@dataclass(frozen=True)
class CellRun:
    """One run of a cell, through all its resumptions."""

    run: str
    source: str
    ranks: str
    snapshot_before: (
        str | None
    )  # the `files` of a snapshot that has the variables just as the cell found them
    activity: tuple[int, int] = (0, 0)  # the ranks', when it ended
    step: int | None = None  # the last that it logged


@dataclass(frozen=True)
class ClusterState:
    """The state at one moment. It is immutable, so any thread may read it."""

    phase: Literal["stopped", "starting", "cancelling", "running"] = "stopped"
    size: int = 0
    members: Mapping[int, Member] = field(default_factory=dict)
    recovers: bool = True
    job_end: float | None = None
    last_cell: int = 0
    faulted_in: int = -1  # the latest cell in which a rank failed, or that was stopped
    changes: int = 0  # counts pushes and restores
    in_cell: bool = False  # from when a cell is accepted until its outcome is known
    background: bool = False
    running: frozenset[int] = frozenset()
    dead: Mapping[int, Died] = field(default_factory=dict)
    stuck: Mapping[int, int] = field(default_factory=dict)  # rank: the cell that it has not left
    returned: frozenset[int] = frozenset()  # answering again, which the user has not been told yet
    pending_repair: PendingRepair | None = None
    repairing: bool = False
    failed_devices: frozenset[int] = frozenset()  # the ranks whose GPUs have had a fatal error
    lost_collectives: str | None = None  # why collectives no longer work, after a failed repair
    snapshot: Snapshot | None = None  # the latest snapshot of these variables
    cell_run: CellRun | None = None  # of the latest cell
    lost_cell: CellRun | None = None  # the first in which a rank died or got stuck, while that lasts
    can_resume: bool = False  # the latest fault has left a cell that %ezpz_resume can go on with
    resumable_source: str | None = None  # that cell's. It is dropped when the same text is run again.
    resumable_snapshot: Snapshot | None = None  # the latest from which the cell of `snapshot` can go on
    autosave_problem: str = ""  # why the latest autosave was not taken
    closing: str = ""  # why the head is going to end the launch
    is_saved_for_end: bool = False  # the head is closing, and the last save is over
    warnings: int = 0  # reports that a scheduler has announced the job's end
    idle_since: float = 0.0  # when the ranks started, or their latest cell ended

    @property
    def work(self) -> int:
        return sum(member.vitals.work for member in self.members.values())

    @property
    def terminating(self) -> list[int]:
        return [
            rank
            for rank, each in self.members.items()
            if each.vitals.is_terminating and rank not in self.dead
        ]

    @property
    def is_ending(self) -> bool:
        return bool(self.closing or self.terminating)

    @property
    def is_broken(self) -> bool:
        return bool(
            self.dead or self.stuck or self.failed_devices or self.pending_repair or self.lost_collectives
        )

    @property
    def alive(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.dead]

    @property
    def free(self) -> list[int]:
        return [rank for rank in self.alive if rank not in self.stuck]

    @property
    def activity(self) -> tuple[int, int]:
        """A value that changes whenever the ranks' variables may have changed."""
        return self.last_cell, self.changes

    def status(self) -> ClusterStatus:
        if self.phase != "running":
            return ClusterStatus("stopped" if self.phase == "stopped" else "starting")
        return ClusterStatus(
            self._state_of_cluster(),
            tuple(map(self._status_of, range(self.size))),
            self.job_end - time.time() if self.job_end else None,
            self.background or (self.repairing and not self.in_cell),
            going_back=self.describe_going_back(),
            can_resume=self.can_resume and not self.in_cell,
            snapshot=self._status_of_snapshot(),
            autosave_problem=self.autosave_problem,
        )

    def _status_of_snapshot(self) -> SnapshotStatus | None:
        if self.snapshot is None:
            return None
        problem = (self.snapshot.cut_off or {}).get("problem", "")
        return SnapshotStatus(
            self.snapshot.time, self.snapshot.step, "" if self.resumable_snapshot else problem
        )

    def snapshot_to_resume_from(self) -> Snapshot | None:
        """Return the snapshot that %ezpz_resume would take the ranks back to, after losing some."""
        snapshot, lost = self.snapshot, self.lost_cell
        if self.resumable_snapshot and self.resumable_snapshot.can_go_on_with(lost.run if lost else None):
            return self.resumable_snapshot
        if snapshot is None or snapshot.can_go_on_with(lost.run if lost else None):
            return snapshot
        return snapshot if lost and lost.snapshot_before == snapshot.files else None

    def describe_going_back(self) -> str:
        """Say what `restart --keep-variables` may lose. Only a save can show whether shards are gone."""
        gone = {*self.dead, *self.failed_devices}
        if not gone:
            return ""
        condition = "A"
        if len(gone) < self.size:
            condition = f"If {name_ranks(gone)} held shards of a model that no other rank has, a"
        if not self.snapshot:
            return f"{condition} restart cannot keep the variables, since there is no snapshot."
        age = format_age(time.time() - self.snapshot.time)
        return (
            f"{condition} restart that keeps the variables takes all ranks back to the snapshot "
            f"{self.snapshot.describe()}, taken {age} ago."
        )

    def _state_of_cluster(self) -> Literal["busy", "broken", "idle"]:
        if self.in_cell or self.repairing:
            return "busy"
        if self.dead or self.stuck or self.lost_collectives:
            return "broken"
        return "idle"

    def _state_of_rank(self, rank: int) -> Literal["dead", "stuck", "idle", "waiting", "busy"]:
        if rank in self.dead:
            return "dead"
        if rank in self.stuck:
            return "stuck"
        if rank not in self.running:
            return "idle"
        return "waiting" if self.members[rank].vitals.stalled else "busy"

    def _status_of(self, rank: int) -> RankStatus:
        member = self.members[rank]
        state = self._state_of_rank(rank)
        vitals = member.vitals
        return RankStatus(
            rank,
            member.host,
            member.device,
            member.pid,
            state,
            vitals.memory,
            vitals.device_memory,
            vitals.utilization,
        )


class Transitions:
    """Each method puts a new `state` in place of the old one, and only the owner's thread may call it."""

    def __init__(self, owner: threading.Thread, log: EventLog) -> None:
        self.state = ClusterState()
        self._owner = owner
        self._log = log

    def start_began(self) -> None:
        self._set(phase="starting")

    def start_cancelled(self) -> None:
        if self.state.phase == "starting":
            self._set(phase="cancelling")

    def connected(self, size: int, members: Sequence[Member]) -> None:
        self._set(size=size, members=dict(enumerate(members)))

    def ranks_answered(self, hellos: Mapping[int, HelloReply]) -> None:
        members = dict(self.state.members)
        for rank, each in hellos.items():
            memory, device_memory = each["memory"]
            members[rank] = Member(
                each["host"], each["pid"], each["device"], Vitals(memory, device_memory, False)
            )
            facts = f"ready, with torch {each['torch']} and {each['backend']}"
            self._log.add("cluster", "\n".join([facts, *each["limits"]]), [rank])
        recovers = all(each["recovers"] for each in hellos.values())
        last_cell = max((each["cell"] for each in hellos.values()), default=0)
        self._set(
            phase="running", members=members, recovers=recovers, last_cell=last_cell, idle_since=time.time()
        )

    def job_end_found(self, job_end: float | None) -> None:
        self._set(job_end=job_end)

    def snapshot_found(self, snapshot: Snapshot | None) -> None:
        candidates = (snapshot, self.state.resumable_snapshot) if snapshot and snapshot.cut_off else ()
        run = (snapshot and snapshot.cut_off or {}).get("run")
        resumable = next((each for each in candidates if each and each.can_go_on_with(run)), None)
        self._set(snapshot=snapshot, resumable_snapshot=resumable)

    def autosave_failed(self, cause: str) -> None:
        self._set(autosave_problem=cause)

    def closing_began(self, cause: str) -> None:
        self._log.add("cluster", f"the head is closing, because {cause}")
        self._set(closing=cause)

    def last_save_ended(self) -> None:
        self._set(is_saved_for_end=bool(self.state.closing))

    def warned(self) -> None:
        self._set(warnings=self.state.warnings + 1)

    def stopped(self) -> None:
        if self.state.phase == "running":
            self._log.add("cluster", "stopped")
        self._set(phase="stopped")

    def vitals_came(self, rank: int, vitals: Vitals) -> None:
        if member := self.state.members.get(rank):
            self._set(members={**self.state.members, rank: replace(member, vitals=vitals)})

    def cell_accepted(self, is_new: bool, background: bool) -> None:
        last_cell = self.state.last_cell + 1 if is_new else self.state.last_cell
        self._set(in_cell=True, last_cell=last_cell, background=background)

    def cell_named(self, cell_run: CellRun, goes_on: bool) -> None:
        is_broken = self.state.dead or self.state.stuck or self.state.failed_devices
        lost_cell = self.state.lost_cell if is_broken else None
        is_dropped = goes_on or cell_run.source == self.state.resumable_source
        self._set(cell_run=cell_run, lost_cell=lost_cell, can_resume=self.state.can_resume and not is_dropped)

    def cell_lost_ranks(self, step: int | None) -> None:
        if self.state.cell_run and not self.state.lost_cell:
            self._set(lost_cell=replace(self.state.cell_run, activity=self.state.activity, step=step))

    def resumability_found(self, can_resume: bool, source: str | None = None) -> None:
        self._set(can_resume=can_resume, resumable_source=source)

    def cell_sent(self, ranks: Collection[int]) -> None:
        self._set(running=frozenset(ranks).difference(self.state.dead))

    def cell_faulted(self) -> None:
        self._set(faulted_in=self.state.last_cell)

    def variables_set(self) -> None:
        self._set(changes=self.state.changes + 1)

    def cell_moved(self, background: bool) -> None:
        self._set(background=background and self.state.in_cell)

    def cell_ended(self) -> None:
        self._set(in_cell=False, background=False, idle_since=time.time())

    def rank_finished(self, rank: int, cell: int) -> None:
        if rank in self.state.running and cell == self.state.last_cell:
            self._set(running=self.state.running - {rank})
        elif rank in self.state.stuck and cell >= self.state.stuck[rank]:
            self._log.add("recovery", "no longer stuck", [rank])
            self._release(rank)

    def ranks_stuck(self, cells: Mapping[int, int]) -> None:
        self._set(running=self.state.running.difference(cells), stuck={**self.state.stuck, **cells})

    def rank_died(self, rank: int, death: Died) -> None:
        if self.state.phase != "stopped":
            self._log.add("death", f"{death.cause}\n{death.last_output}".strip(), [rank])
        self._release(rank, dead={**self.state.dead, rank: death}, returned=self.state.returned - {rank})

    def rank_returned(self, rank: int) -> None:
        """The rank counts as stuck until it reports the end of any cell."""
        state = self.state
        self._log.add("recovery", "answers again", [rank])
        dead = {other: death for other, death in state.dead.items() if other != rank}
        self._set(dead=dead, stuck={**state.stuck, rank: 0}, returned=state.returned | {rank})
        if state.recovers:  # faults are not recorded while a rank is dead, so repair everything
            self._set(pending_repair=PendingRepair(None, True, range(state.size)))

    def returns_told(self) -> None:
        self._set(returned=frozenset())

    def repair_needed(self, pending_repair: PendingRepair) -> None:
        # A repair that is already waiting covers every group, so it is not replaced.
        self._set(pending_repair=self.state.pending_repair or pending_repair)

    def repair_began(self) -> None:
        self._set(repairing=True)

    def repair_ended(self) -> None:
        self._set(repairing=False, pending_repair=None)

    def devices_failed(self, ranks: Collection[int]) -> None:
        self._set(failed_devices=self.state.failed_devices.union(ranks))

    def collectives_lost(self, why: str) -> None:
        self._set(lost_collectives=why)

    def _release(self, rank: int, **changes: Any) -> None:
        stuck = {other: cell for other, cell in self.state.stuck.items() if other != rank}
        self._set(running=self.state.running - {rank}, stuck=stuck, **changes)

    def _set(self, **changes: Any) -> None:
        assert threading.current_thread() is self._owner, "only the owner's thread changes a cluster's state"
        self.state = replace(self.state, **changes)
