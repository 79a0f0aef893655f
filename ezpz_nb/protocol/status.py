"""The one model of a cluster's state that every view draws."""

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


@dataclass(frozen=True)
class ClusterStatus:
    state: str  # stopped, starting, idle, busy or broken
    ranks: tuple[RankStatus, ...] = ()
    time_left: float | None = None  # seconds until the job ends
    background: bool = False  # whether the running cell is a background one
    job: str = ""  # how the job stands that was submitted for the ranks
    going_back: str = ""  # after a death: how far back a restart that keeps the variables may have to go
