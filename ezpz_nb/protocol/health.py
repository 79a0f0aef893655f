"""What a rank measures during training, so that the kernel can tell when the run is unwell."""

from __future__ import annotations

from typing import TypedDict


class Window(TypedDict):
    """A stretch of training that lasts a few seconds and several updates."""

    updates: int
    data_share: float  # of the time, in which the rank waited for a DataLoader
    waiting_share: float  # of the time, in which it had begun a collective that had not finished
    groups: list[str]  # the process groups in which it communicated
    memory: int  # bytes of its own on the host, at the end
    device_memory: int


class Fingerprints(TypedDict):
    """The parameters of a replica, just before an update."""

    moment: str  # equal on the ranks whose parameters should be equal
    updates: int  # that the cell has taken
    sums: dict[str, list[float]]  # by name: the sum of a sample of the values, and of their magnitudes
