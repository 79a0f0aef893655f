"""What a rank tells the kernel. Events travel as JSON, in the order in which they happened."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ezpz_nb.protocol.health import Fingerprints, Window
from ezpz_nb.protocol.profile import Report

# The kernel that attaches to a kept cluster must speak the same version.
VERSION = 10
REQUEST = "ezpz_request"
EVENTS = "ezpz_events"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_VITALS_PER_SECOND = 256  # the most that the kernel receives, however many ranks there are
IDLE_INTERVALS = 5  # an idle rank sends its `Vitals` this many times less often than a busy one


def vitals_interval(world_size: int) -> float:
    """Seconds between a busy rank's `Vitals`."""
    return max(1.0, world_size / _VITALS_PER_SECOND)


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
    stalled: bool  # the rank has been in one communication call for several seconds
    work: int = 0  # grows with each update of an optimizer, and as a long cell goes on
    is_terminating: bool = False  # it has got SIGTERM, and waits for a last save
    utilization: int | None = None  # of its accelerator, in percent


@dataclass(frozen=True)
class Closing(Event):
    """Made in the kernel, when the head reports that it is going to end the launch."""

    cause: str


@dataclass(frozen=True)
class Warned(Event):
    """Made in the kernel, when the head or a keeper reports a scheduler's warning."""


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
    """The current text form of a displayed widget, or None once it is closed."""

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
    """The rank is about to send the cell's output again, from the event with the number `first`."""

    first: int
    overflowed: bool = False  # earlier output was dropped before any kernel had shown it


@dataclass(frozen=True)
class Metrics(CellEvent):
    payload: dict[str, Any]


@dataclass(frozen=True)
class Health(CellEvent):
    window: Window | None
    fingerprints: list[Fingerprints]


@dataclass(frozen=True)
class Prompt(CellEvent):
    """A request for input. Ranks send the same `key` when they reach the same line for the nth time."""

    key: str
    kind: str  # input, password, breakpoint (asks to open the debugger) or debugger (asks for a command)
    text: str = ""


@dataclass(frozen=True)
class Resumed(CellEvent):
    """The debugger that was opened at the breakpoint `key` has let the code run again."""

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
    active: bool = False  # the cell communicated, or updated training state
    has_group: bool = True
    lost_device: bool = False  # the rank's GPU has had a fatal error, and cannot be used again
    receipt: int = 0  # for the metrics that this rank logged
    profile: Report | None = None
    has_looped: bool = False  # so the cell may be able to go on after a fault


_SENT_BY_RANKS = (
    Reply,
    Vitals,
    WidgetMessage,
    WidgetText,
    *OUTPUT,
    Resuming,
    Metrics,
    Health,
    Prompt,
    Resumed,
    Raised,
    Finished,
)
_TYPES = {kind.__name__: kind for kind in _SENT_BY_RANKS}


def pack_buffers(buffers: Iterable[Any]) -> list[str]:
    return [base64.b64encode(memoryview(buffer).tobytes()).decode() for buffer in buffers]


def unpack_buffers(buffers: Iterable[str]) -> list[memoryview]:
    return [memoryview(base64.b64decode(buffer)) for buffer in buffers]


def encode(rank: int, events: Iterable[Event]) -> bytes:
    batch = [rank, [(type(event).__name__, event) for event in events]]
    # Jupyter cannot send a lone surrogate, as in a badly encoded file name, so it is replaced.
    return json.dumps(batch, default=vars, ensure_ascii=False).encode(errors="replace")


def decode(data: bytes) -> tuple[int, list[Event]]:
    rank, items = json.loads(data)
    events: list[Event] = []
    for name, fields in items:
        if fields.get("failure"):
            fields["failure"] = Failure(**fields["failure"])
        events.append(_TYPES[name](**fields))
    return rank, events
