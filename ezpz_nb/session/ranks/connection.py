"""The kernel's connection to the controller, in ipyparallel's wire protocol.

ipyparallel's Client would store every result, hide the order of messages, and take half a second to import.
"""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable, Iterable
from threading import Thread
from typing import Any

import zmq
from jupyter_client.session import Session

from ezpz_nb.protocol import events
from ezpz_nb.protocol.requests import Message
from ezpz_nb.session.ranks.client import Deliver
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.state import Beating, Silent

_TICK_SECONDS = 0.5
_QUICK_TICK_SECONDS = 0.005
_MOST_AT_ONCE = 1024  # messages read from one socket before the other and the timer get a turn
# Plain integers, because using these flags as enums takes longer than sending a frame.
_SNDMORE = int(zmq.SNDMORE)
_NOBLOCK = int(zmq.NOBLOCK)


class ControllerConnection:
    """One thread sends. Another, the connection's own, calls `deliver` and `on_tick`."""

    def __init__(
        self, info: dict[str, Any], deliver: Deliver, on_tick: Callable[[], None], log: EventLog
    ) -> None:
        self._info = info
        self._deliver = deliver
        self._on_tick = on_tick
        self._log = log
        self._session = Session(key=info["key"].encode(), signature_scheme=info["signature_scheme"])
        self._context = zmq.Context()
        self._keys = zmq.curve_keypair()
        self._requests = self._connect(zmq.DEALER, "control")
        self._iopub = self._connect(zmq.SUB, "iopub")
        self._notices = self._connect(zmq.SUB, "notification")
        self._iopub.subscribe(events.EVENTS)
        self._notices.subscribe(b"")
        self._tick_at = 0.0
        self._tick_seconds = _TICK_SECONDS
        self._waker = self._context.socket(zmq.PAIR)  # a message on it ends the reader's wait
        self._waker.bind("inproc://reader")
        self._woken = self._context.socket(zmq.PAIR)
        self._woken.connect("inproc://reader")
        Thread(target=self._read, name="ezpz_nb reader", daemon=True).start()

    def send(self, ranks: Iterable[int], message: Message) -> None:
        ranks = list(ranks)
        if self._requests.closed or not ranks:
            return
        *frames, last = self._session.serialize(self._session.msg(events.REQUEST, dict(message)))
        send = self._requests.send
        for rank in ranks:
            for frame in (events.engine_identity(rank).encode(), *frames):
                send(frame, _SNDMORE)
            send(last)

    def tick_quickly(self) -> None:
        """Call `on_tick` at short intervals from now on."""
        self._tick_seconds = _QUICK_TICK_SECONDS
        self._tick_at = 0.0
        with contextlib.suppress(zmq.ZMQError):  # the connection has been closed
            self._waker.send(b"", _NOBLOCK)

    def close(self) -> None:
        self._requests.close()
        self._waker.close(linger=0)
        self._context.term()

    def _connect(self, kind: int, channel: str) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.sndhwm = 0  # no limit on queued messages, so none is dropped
        socket.rcvhwm = 0
        socket.reconnect_ivl = 20
        socket.reconnect_ivl_max = 500
        socket.curve_publickey, socket.curve_secretkey = self._keys
        socket.curve_serverkey = self._info["curve_serverkey"].encode()
        socket.connect(f"{self._info['interface']}:{self._info[channel]}")
        return socket

    def _read(self) -> None:
        poller = zmq.Poller()
        with self._iopub, self._notices, self._woken:
            for socket in (self._iopub, self._notices, self._woken):
                poller.register(socket, zmq.POLLIN)
            while not self._requests.closed:
                try:
                    self._read_once(poller)
                except zmq.ContextTerminated:
                    return
                except Exception:  # one bad message must not cut the kernel off from its ranks
                    self._log.add("fault", f"ezpz_nb could not read a message:\n{traceback.format_exc()}")

    def _read_once(self, poller: zmq.Poller) -> None:
        for socket, _ in poller.poll(int(1000 * self._tick_seconds)):
            if socket is self._woken:
                socket.recv()
                continue
            take = self._take_events if socket is self._iopub else self._take_notice
            with contextlib.suppress(zmq.Again):
                for _ in range(_MOST_AT_ONCE):
                    take(socket.recv_multipart(_NOBLOCK))
        if time.monotonic() >= self._tick_at:
            self._tick_at = time.monotonic() + 0.9 * self._tick_seconds
            self._on_tick()

    def _take_events(self, frames: list[bytes]) -> None:
        self._deliver(*events.decode(frames[-1]))

    def _take_notice(self, frames: list[bytes]) -> None:
        notice = self._session.deserialize(self._session.feed_identities(frames)[1])
        if notice["msg_type"] == "unregistration_notification":
            self._deliver(notice["content"]["id"], [Silent()])
        elif notice["msg_type"] == "registration_notification":
            self._deliver(notice["content"]["id"], [Beating()])
