"""The profile that one rank reports."""

from __future__ import annotations

from typing import TypedDict

PROFILERS = ("torch", "python", "memory")
NO_KERNELS = "torch's profiler recorded no kernels on the device, so these times are only the host's."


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
    collectives: list[float]  # only the time that no compute overlaps
    # Python's profiler cannot see into backward(), where DDP waits for its peers.
    backward: float  # seconds in backward()
    synced: bool  # whether backward() seems to have run collectives
    ops: list[Operator]
    # Seconds by operator or function, without any wait for a collective. Python's leaves out `backward`.
    work: dict[str, float]
    tree: str  # Python's call tree
    traces: list[str]
    notes: list[str]


def was_cut_short(report: Report) -> bool:
    """Whether the recording stopped before the profiled block ended."""
    return report["recorded"] < report["seconds"]


# What memory is used for. Sizes by kind are lists in this order. The last kind is whatever more an
# accelerator's allocator has handed out than the tensors that were found.
MEMORY_KINDS = ("parameters", "gradients", "optimizer state", "activations", "other", "untracked")
NO_MODULE = "(in no module)"


class MemoryRow(TypedDict):
    name: str  # of a line or a module
    at_peak: list[int]  # bytes by kind
    most: int  # the most bytes that it held at any time; only lines have this


class MemoryReport(TypedDict):
    kind: str  # memory
    rank: int
    device: str
    seconds: float
    start: int  # bytes
    end: int
    peak: list[int]  # bytes by kind
    peak_seconds: float
    peak_line: str
    peak_module: str
    allocator_peak: int | None  # the CPU's allocator keeps no count
    lines: list[MemoryRow]
    modules: list[MemoryRow]
    timeline: list[list[int]]  # the most in each of some equal periods, by kind
    period: float  # seconds
    notes: list[str]
