"""The kernel's connection to the controller, in ipyparallel's wire protocol.

ipyparallel's Client would keep every result, hide the order of messages, and take half a second to import.
"""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import zmq
from jupyter_client.session import Session

from ezpz_nb.protocol import events
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.events import Event, Reply
from ezpz_nb.protocol.ranks import name_ranks

_TICK_SECONDS = 0.5


class Answers:
    """The replies to one request, as they come in."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self.waiting = set(ranks)
        self.values: dict[int, Any] = {}
        self.errors: dict[int, str] = {}
        self._complete = threading.Event()
        if not self.waiting:
            self._complete.set()

    def settle(self, rank: int, value: Any = None, error: str | None = None) -> None:
        if rank in self.waiting:
            if error is None:
                self.values[rank] = value
            else:
                self.errors[rank] = error.strip()
            self.waiting.discard(rank)
            if not self.waiting:
                self._complete.set()

    def within(self, seconds: float) -> dict[int, Any]:
        """Return the replies that have come after at most `seconds`."""
        self._complete.wait(seconds)
        return dict(self.values)

    def all(self, seconds: float = float("inf")) -> dict[int, Any]:
        """Return every rank's reply, or raise. A rank that fails may leave its peers waiting for it."""
        deadline = time.monotonic() + seconds
        while not self._complete.wait(0.2) and not self.errors:
            if time.monotonic() > deadline:
                raise EzpzError(f"No answer within {seconds:.0f} s from {name_ranks(set(self.waiting))}.")
        if errors := dict(self.errors):
            first = errors[min(errors)]
            raise EzpzError(f"On {name_ranks(rank for rank in errors if errors[rank] == first)}: {first}")
        return dict(sorted(self.values.items()))


class Link:
    """`on_event` and `on_tick` are called on the link's own thread; `on_lost` when a heartbeat stops."""

    def __init__(
        self,
        info: dict[str, Any],
        on_event: Callable[[int, Event], None],
        on_lost: Callable[[int], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._info = info
        self._on_event, self._on_lost, self._on_tick = on_event, on_lost, on_tick
        self._session = Session(key=info["key"].encode(), signature_scheme=info["signature_scheme"])
        self._context = zmq.Context()
        self._keys = zmq.curve_keypair()
        self._requests = self._connect(zmq.DEALER, "control")
        self._send_lock = threading.Lock()
        self._pending: WeakValueDictionary[str, Answers] = WeakValueDictionary()
        self._pending_lock = threading.Lock()
        self._gone: dict[int, str] = {}
        threading.Thread(target=self._read, name="ezpz_nb link", daemon=True).start()

    def tell(self, ranks: Iterable[int], operation: str, /, **arguments: Any) -> None:
        self._send(ranks, {"id": "", "operation": operation, "arguments": arguments})

    def ask(self, ranks: Iterable[int], operation: str, /, **arguments: Any) -> Answers:
        answers, request = Answers(ranks), uuid.uuid4().hex
        targets = sorted(answers.waiting)
        with self._pending_lock:
            self._pending[request] = answers
            for rank, cause in self._gone.items():
                answers.settle(rank, error=cause)
        self._send(targets, {"id": request, "operation": operation, "arguments": arguments})
        return answers

    def give_up_on(self, rank: int, cause: str) -> None:
        with self._pending_lock:
            self._gone[rank] = cause
            for answers in list(self._pending.values()):
                answers.settle(rank, error=cause)

    def close(self) -> None:
        with self._send_lock:
            self._requests.close()
        self._context.term()

    def _send(self, ranks: Iterable[int], content: dict[str, Any]) -> None:
        frames = self._session.serialize(self._session.msg(events.REQUEST, content))
        with self._send_lock:
            for rank in () if self._requests.closed else ranks:
                self._send_whole([events.engine_identity(rank).encode(), *frames])

    def _send_whole(self, frames: list[bytes]) -> None:
        try:
            self._requests.send_multipart(frames)
        except KeyboardInterrupt:  # half a message would garble the next one
            self._requests.close()
            self._requests = self._connect(zmq.DEALER, "control")
            raise

    def _connect(self, kind: int, channel: str) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.linger = socket.sndhwm = socket.rcvhwm = 0
        socket.reconnect_ivl = 20
        socket.reconnect_ivl_max = 500
        socket.curve_publickey, socket.curve_secretkey = self._keys
        socket.curve_serverkey = self._info["curve_serverkey"].encode()
        socket.connect(f"{self._info['interface']}:{self._info[channel]}")
        return socket

    def _read(self) -> None:
        with contextlib.suppress(zmq.ZMQError), contextlib.ExitStack() as sockets:  # until the link is closed
            iopub = sockets.enter_context(self._connect(zmq.SUB, "iopub"))
            notices = sockets.enter_context(self._connect(zmq.SUB, "notification"))
            iopub.subscribe(events.EVENTS)
            notices.subscribe(b"")
            poller = zmq.Poller()
            poller.register(iopub, zmq.POLLIN)
            poller.register(notices, zmq.POLLIN)
            due = 0.0
            while True:
                for socket, _ in poller.poll(int(1000 * _TICK_SECONDS)):
                    frames = socket.recv_multipart()
                    if socket is iopub:
                        self._take_events(frames[-1])
                    else:
                        self._take_notice(frames)
                if time.monotonic() >= due:
                    due = time.monotonic() + 0.9 * _TICK_SECONDS
                    self._on_tick()

    def _take_events(self, data: bytes) -> None:
        rank, batch = events.decode(data)
        for event in batch:
            if not isinstance(event, Reply):
                self._on_event(rank, event)
            elif answers := self._pending.get(event.request):
                answers.settle(rank, event.value, event.error)

    def _take_notice(self, frames: list[bytes]) -> None:
        message = self._session.deserialize(self._session.feed_identities(frames)[1])
        if message["msg_type"] == "unregistration_notification":
            self._on_lost(message["content"]["id"])
