"""What a rank tells the kernel. Events travel as JSON, in the order in which they happened."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ezpz_nb.protocol.profile import Report

# The kernel that attaches to a kept cluster must speak the same version.
VERSION = 7
REQUEST = "ezpz_request"
EVENTS = "ezpz_events"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_VITALS_A_SECOND = 256  # that the kernel takes in, however many ranks there are
IDLE_INTERVALS = 5  # between an idle rank's


def vitals_interval(world_size: int) -> float:
    """Seconds between a busy rank's `Vitals`."""
    return max(1.0, world_size / _VITALS_A_SECOND)


def engine_identity(rank: int) -> str:
    return f"rank-{rank}"


@dataclass(frozen=True)
class Event:
    pass


@dataclass(frozen=True)
class Reply(Event):
    request: str  # empty for the error of a request whose reply nobody awaits
    value: Any = None
    error: str | None = None


@dataclass(frozen=True)
class Vitals(Event):
    memory: int
    device_memory: int
    stalled: bool  # has stood in one communication call for seconds


@dataclass(frozen=True)
class Died(Event):
    """Made in the kernel, from a keeper's report or a lost heartbeat."""

    cause: str
    last_output: str = ""


@dataclass(frozen=True)
class WidgetMessage(Event):
    """From a widget on rank 0 to the page, in Jupyter's widget protocol."""

    model: str
    kind: str  # comm_open, comm_msg or comm_close
    data: dict[str, Any]
    buffers: list[str]


@dataclass(frozen=True)
class WidgetText(Event):
    """How a displayed widget reads now. None says that it is closed."""

    model: str
    text: str | None


@dataclass(frozen=True)
class CellEvent(Event):
    cell: int


@dataclass(frozen=True)
class Text(CellEvent):
    stream: str
    text: str


@dataclass(frozen=True)
class Display(CellEvent):
    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class WidgetDisplay(CellEvent):
    model: str
    kind: str  # the widget's class


@dataclass(frozen=True)
class Clear(CellEvent):
    wait: bool


OUTPUT = (Text, Display, WidgetDisplay, Clear)


@dataclass(frozen=True)
class Resuming(CellEvent):
    """The rank's output follows again, from the event with this number."""

    first: int
    overflowed: bool = False  # some before that one has been neither shown nor kept


@dataclass(frozen=True)
class Metrics(CellEvent):
    payload: dict[str, Any]


@dataclass(frozen=True)
class Prompt(CellEvent):
    """Ranks that ask with the same `key` have reached the same call for the same time."""

    key: str
    kind: str  # input, password, breakpoint (may I have the debugger?) or debugger (its next command)
    text: str = ""


@dataclass(frozen=True)
class Resumed(CellEvent):
    """The debugger opened at the breakpoint `key` lets the code run again."""

    key: str


@dataclass(frozen=True)
class Raised(CellEvent):
    """Sent ahead of `Finished`, so that peers are freed while the traceback is formatted."""

    summary: str


@dataclass(frozen=True)
class Failure:
    kind: str  # error, interrupt or communication
    ename: str
    evalue: str
    where: str
    traceback: str = ""
    missing_name: str | None = None


@dataclass(frozen=True)
class Finished(CellEvent):
    failure: Failure | None = None
    active: bool = False  # communicated, or updated training state
    has_group: bool = True
    lost_device: bool = False  # an error in a kernel has spoilt the accelerator for this process
    receipt: int = 0  # for the metrics that this rank logged
    profile: Report | None = None


_TYPES = {
    kind.__name__: kind
    for kind in (Reply, Vitals, Text, Display, Clear, Metrics, Prompt, Resumed, Raised, Finished)
    + (WidgetMessage, WidgetText, WidgetDisplay, Resuming)
}


def pack_buffers(buffers: Iterable[Any]) -> list[str]:
    return [base64.b64encode(memoryview(buffer).tobytes()).decode() for buffer in buffers]


def unpack_buffers(buffers: Iterable[str]) -> list[memoryview]:
    return [memoryview(base64.b64decode(buffer)) for buffer in buffers]


def encode(rank: int, events: Iterable[Event]) -> bytes:
    batch = [rank, [(type(event).__name__, event) for event in events]]
    # A lone surrogate, as in a badly encoded file name, is more than Jupyter can send on.
    return json.dumps(batch, default=vars, ensure_ascii=False).encode(errors="replace")


def decode(data: bytes) -> tuple[int, list[Event]]:
    rank, items = json.loads(data)
    events: list[Event] = []
    for name, fields in items:
        if fields.get("failure"):
            fields["failure"] = Failure(**fields["failure"])
        events.append(_TYPES[name](**fields))
    return rank, events
