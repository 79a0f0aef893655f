"""What ranks answer to requests. Replies travel as JSON, so they are dicts with declared keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from ezpz_nb.protocol.collective_counts import Counts


class Greeting(TypedDict):
    version: int
    host: str
    pid: int
    device: str
    torch: str
    backend: str
    memory: Sequence[int]  # bytes on the host, and on the device
    output: str  # what the rank printed as it started
    recovers: bool
    limits: list[str]
    cell: int  # the latest that it has heard of
    ran: int  # the latest that it was asked to run
    busy: bool
    failed: bool  # in that cell
    unrepaired: bool  # no kernel has finished with its latest fault


class Whereabouts(TypedDict):
    counts: Counts
    call: str  # in which the rank may be waiting for others
    where: str
    traffic: int  # bytes received
    asynchronous: bool  # its collectives are queued on a device
    unsettled: bool  # the device has not finished them
    refusal: str  # why its groups cannot be closed


class HoldPoint(TypedDict):
    position: int
    step: int | None
    held: bool


class Completions(TypedDict):
    matches: list[str]
    start: int
    end: int


class Progress(TypedDict):
    name: str
    steps: int  # that its optimizers finished in this cell
    torn: bool  # another was begun


class ModelSurvey(Progress):
    size: int  # of its process group
    in_backward: bool
    digests: dict[str, Any]


class OptimizerSurvey(Progress):
    sharded: bool


class TrainingSurvey(TypedDict):
    models: dict[str, ModelSurvey]
    optimizers: dict[str, OptimizerSurvey]  # those that train no DDP model
    mid_iteration: bool  # a sharded model is


class Ticket(TypedDict):
    """Where packed variables can be fetched."""

    url: str
    key: str | None
    parcels: Sequence[Any]
