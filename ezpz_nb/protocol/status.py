"""A cluster's state, as `%ezpz_cluster status` and the side panel show it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    device: str
    pid: int
    state: str  # starting, idle, busy, waiting, stuck or dead
    memory: int  # resident bytes
    device_memory: int = 0
    utilization: int | None = None  # of its accelerator, in percent


@dataclass(frozen=True)
class SnapshotStatus:
    time: float
    step: int | None
    problem: str  # why its cell cannot go on from it


@dataclass(frozen=True)
class ClusterStatus:
    state: str  # stopped, starting, idle, busy or broken
    ranks: tuple[RankStatus, ...] = ()
    time_left: float | None = None  # seconds until the job ends
    background: bool = False  # whether the running cell is a background one
    job: str = ""  # the state of the job that was submitted for the ranks
    going_back: str = ""  # after a death: how far back `restart --keep-variables` may have to go
    can_resume: bool = False  # whether %ezpz_resume has a cell to go on with
    snapshot: SnapshotStatus | None = None  # the latest of these variables
    autosave_problem: str = ""  # why the latest autosave was not taken
    idle_seconds: float = 0.0
