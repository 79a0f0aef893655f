"""What one rank tells of its profile."""

from __future__ import annotations

from typing import TypedDict

PROFILERS = ("torch", "python")


class Operator(TypedDict):
    name: str
    calls: int | None  # a sampling profiler does not count calls
    self_seconds: float
    total_seconds: float
    device_seconds: float
    memory_bytes: int  # allocated inside it, whether or not freed again
    flops: int


class Report(TypedDict):
    kind: str  # torch or python
    rank: int
    start: float  # Unix time
    recorded: float  # seconds
    seconds: float  # of the whole block, which is more than `recorded` if the recording was cut short
    # Seconds spent so far, at evenly spaced times from the start to the end of the recording.
    compute: list[float]
    collectives: list[float]  # in a collective, with no compute to hide it
    # Python's profiler cannot see into backward(), where DDP waits for its peers.
    backward: float  # seconds
    synced: bool  # whether the ranks seem to have met in there
    ops: list[Operator]
    # Seconds by operator or function, without any wait for a collective. Python's leaves out `backward`.
    work: dict[str, float]
    tree: str
    traces: list[str]
    notes: list[str]
