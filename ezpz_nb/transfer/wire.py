"""Carries parcels over sockets of their own, so that the controller never holds or copies them.

A receiver asks for a few chunks at a time, and reads them into the memory that its variables will have.
From there it serves the receivers behind it, each chunk as soon as it has come.
"""

from __future__ import annotations

import struct
import threading
import time
import uuid
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import Endpoint, Ticket
from ezpz_nb.transfer import sockets, tensors
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.packing import Parcel, blaming, check_room, unpack

_CHUNK_BYTES = 1 << 21
_BYTES_IN_FLIGHT = 4 * _CHUNK_BYTES
_CHUNKS_IN_FLIGHT = 64
_SENDERS_AT_ONCE = 8
BYTES_AT_ONCE = 1 << 26  # of several senders together
_SILENCE_SECONDS = 30
_CANCEL_MILLISECONDS = 200
_REFUSALS = 30  # after which the sender is gone; a busy one may refuse a few
_ASK = struct.Struct("!QQ")  # piece and offset; big-endian, so that asks compare as their chunks do
_DONE = b""


def sizes_of(parcels: Sequence[Parcel]) -> list[Any]:
    """Return what a receiver must know to make room."""
    return [
        [one.name, len(one.body), list(map(len, one.buffers)), list(map(len, one.storages))]
        for one in parcels
    ]


def _chunk(pieces: Sequence[memoryview], ask: bytes) -> memoryview:
    piece, offset = _ASK.unpack(ask)
    return pieces[piece][offset : offset + _CHUNK_BYTES]


def _new_socket(context: zmq.Context[Any], kind: int) -> zmq.Socket:
    socket: zmq.Socket = context.socket(kind)
    socket.linger = 0
    return socket


class Offer:
    """Serves parcels until it is closed. Call `listen` or `dial`, once."""

    def __init__(self, parcels: Sequence[Parcel]) -> None:
        self._pieces = [piece for one in parcels for piece in (one.body, *one.buffers, *one.storages)]
        self._sizes = sizes_of(parcels)
        self._context = zmq.Context()
        self._endpoint: Endpoint | None = None

    def listen(self, address: str | None) -> Ticket:
        socket = _new_socket(self._context, zmq.ROUTER)
        try:
            self._endpoint = sockets.listen(socket, address)
        finally:
            self._start(socket)
        return {"endpoint": self._endpoint, "parcels": self._sizes}

    def dial(self, receiver: Endpoint) -> None:
        socket = _new_socket(self._context, zmq.ROUTER)
        try:
            sockets.dial(socket, receiver)
        finally:
            self._start(socket)

    def _start(self, socket: zmq.Socket) -> None:
        threading.Thread(target=self._serve, args=(socket,), name="offer", daemon=True).start()

    def _serve(self, socket: zmq.Socket) -> None:
        try:
            while True:
                receiver, ask = socket.recv_multipart()
                if ask != _DONE:
                    socket.send_multipart([receiver, ask, _chunk(self._pieces, ask)], copy=False)
        except zmq.ContextTerminated:
            pass
        finally:
            socket.close()

    def close(self) -> None:
        self._context.term()
        self._pieces = []
        sockets.remove(self._endpoint)


class Receiver:
    """Room for parcels, which `sharers` processes on this host are receiving."""

    def __init__(self, sizes: Sequence[Any], sharers: int = 1) -> None:
        needed = 0
        for name, body, buffers, storages in sizes:
            needed += sharers * (2 * body + sum(buffers) + sum(storages))
            check_room(name, needed)
        self._landing: dict[str, tuple[Any, list[Any], list[Any]]] = {}
        self._pieces: list[memoryview] = []
        for name, body_size, buffer_sizes, storage_sizes in sizes:
            with blaming(name, "received"):
                body, *buffers = map(bytearray, (body_size, *buffer_sizes))
                storages = list(map(tensors.new_storage, storage_sizes))
            self._landing[name] = (body, buffers, storages)
            self._pieces += [memoryview(each) for each in (body, *buffers)]
            self._pieces += map(tensors.view_of, storages)
        self.names = list(self._landing)
        self._unasked = deque(
            _ASK.pack(index, offset)
            for index, piece in enumerate(self._pieces)
            for offset in range(0, len(piece), _CHUNK_BYTES)
        )
        self._asked: deque[bytes] = deque()
        self._in_flight = self._refusals = 0
        self._is_cancelled = False
        self._endpoints: list[Endpoint] = []
        self._sockets: tuple[zmq.Socket, zmq.Socket] | None = None
        self._outlet: zmq.Socket | None = None

    def listen_for_sender(self, address: str | None) -> Endpoint:
        self._endpoints.append(sockets.listen(self._inlet()[0], address))
        return self._endpoints[-1]

    def listen_for_takers(self, address: str | None) -> Endpoint:
        self._outlet = _new_socket(zmq.Context.instance(), zmq.ROUTER)
        self._endpoints.append(sockets.listen(self._outlet, address))
        return self._endpoints[-1]

    def fill(self, source: Endpoint | None, sender: str = "The sender", takers: Sequence[int] = ()) -> None:
        """Return once this process and `takers` have every byte. With no `source`, the sender dials."""
        try:
            if source:
                sockets.dial(self._inlet()[0], source)
            self._fill(sender, takers)
        finally:
            self.close()

    def unpack(self, arrival: Arrival) -> dict[str, Any]:
        """Only after `fill`: unpickling runs the user's code, which may write to what takers still read."""
        return unpack(self._landing, arrival)

    def cancel(self) -> None:
        """Make `fill` raise. Any thread may call it."""
        self._is_cancelled = True

    def close(self) -> None:
        if self._sockets:
            self._sockets[0].disable_monitor()  # a report that nobody can take would block the context
        for socket in filter(None, (*(self._sockets or ()), self._outlet)):
            socket.close()
        while self._endpoints:
            sockets.remove(self._endpoints.pop())
        self._sockets = self._outlet = None
        self._pieces = []

    def _inlet(self) -> tuple[zmq.Socket, zmq.Socket]:
        """Return a socket, and another that hears when the first is refused a connection or loses it."""
        if not self._sockets:
            socket = _new_socket(zmq.Context.instance(), zmq.DEALER)
            mishaps = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
            self._sockets = socket, socket.get_monitor_socket(mishaps, f"inproc://{uuid.uuid4()}")
        return self._sockets

    def _fill(self, sender: str, takers: Sequence[int]) -> None:
        (inlet, mishaps), outlet = self._inlet(), self._outlet
        poller, heard_at = zmq.Poller(), time.monotonic()
        if outlet:
            poller.register(outlet, zmq.POLLIN)
        wanted: dict[bytes, deque[bytes]] = {}  # the asks that wait, by taker
        done: set[bytes] = set()
        while (is_filling := self._next() is not None) or len(done) < len(takers):
            poller.register(inlet, is_filling and zmq.POLLIN | (zmq.POLLOUT if self._may_ask() else 0))
            poller.register(mishaps, is_filling and zmq.POLLIN)
            ready = dict(poller.poll(_CANCEL_MILLISECONDS))
            if self._is_cancelled:
                raise EzpzError("The transfer was given up. Nothing was changed.")
            if ready.get(inlet, 0) & zmq.POLLIN:
                self._receive(inlet, sender)
            elif mishaps in ready:
                self._note_mishap(mishaps, sender)
            if ready.get(inlet, 0) & zmq.POLLOUT:
                self._ask(inlet)
            if outlet and outlet in ready:
                taker, ask = outlet.recv_multipart()
                if ask == _DONE:
                    done.add(taker)
                else:
                    wanted.setdefault(taker, deque()).append(ask)
            if outlet:
                self._pass_on(outlet, wanted)
            if inlet in ready or outlet in ready:
                heard_at = time.monotonic()
            elif time.monotonic() > heard_at + _SILENCE_SECONDS:
                raise _silence(sender if is_filling else f"A receiver ({name_ranks(takers)})")

    def _next(self) -> bytes | None:
        """Return the first chunk that has not come."""
        return self._asked[0] if self._asked else self._unasked[0] if self._unasked else None

    def _may_ask(self) -> bool:
        has_room = self._in_flight < _BYTES_IN_FLIGHT and len(self._asked) < _CHUNKS_IN_FLIGHT
        return has_room and bool(self._unasked)

    def _ask(self, inlet: zmq.Socket) -> None:
        while self._may_ask() and _try_to_send(inlet, self._unasked[0]):
            self._asked.append(self._unasked.popleft())
            self._in_flight += len(_chunk(self._pieces, self._asked[-1]))

    def _receive(self, inlet: zmq.Socket, sender: str) -> None:
        ask, chunk = inlet.recv(), inlet.recv(copy=False).buffer
        if not self._asked or ask != self._asked[0]:  # a connection was made again, and lost some
            raise _gone(sender)
        _chunk(self._pieces, ask)[:] = chunk
        self._asked.popleft()
        self._in_flight -= len(chunk)
        if self._next() is None:
            inlet.linger = 1000 * _SILENCE_SECONDS
            _try_to_send(inlet, _DONE)

    def _note_mishap(self, mishaps: zmq.Socket, sender: str) -> None:
        self._refusals += 1
        event = parse_monitor_message(mishaps.recv_multipart())["event"]
        if event == zmq.EVENT_DISCONNECTED or self._refusals >= _REFUSALS:
            raise _gone(sender)

    def _pass_on(self, outlet: zmq.Socket, wanted: dict[bytes, deque[bytes]]) -> None:
        missing = self._next()
        for taker, asks in wanted.items():
            while asks and (missing is None or asks[0] < missing):
                ask = asks.popleft()
                outlet.send_multipart([taker, ask, _chunk(self._pieces, ask)], copy=False)


def _try_to_send(socket: zmq.Socket, message: bytes) -> bool:
    """A socket that listens would wait for good, if its peer has just gone."""
    try:
        socket.send(message, zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


def _gone(sender: str) -> EzpzError:
    return EzpzError(
        f"{sender} has gone, or cannot be reached: see %ezpz_cluster status, and try again. "
        "Nothing was changed."
    )


def _silence(peer: str) -> EzpzError:
    return EzpzError(
        f"{peer} was silent for {_SILENCE_SECONDS} s: it may be frozen, or a firewall may be in the way. "
        "See %ezpz_cluster status, and try again. Nothing was changed."
    )


def size_of(ticket: Ticket) -> int:
    return sum(body + sum(buffers) + sum(storages) for _, body, buffers, storages in ticket["parcels"])


def fetch(tickets: Sequence[Ticket], arrival: Arrival | None = None) -> Generator[dict[str, Any], None, None]:
    """Yield each sender's variables by name, in order. Small offers are fetched several at a time."""
    waiting, begun = deque(tickets), deque[tuple[int, Receiver, "Future[None]"]]()
    pool = ThreadPoolExecutor(_SENDERS_AT_ONCE, "fetch")  # here, a zmq.Frame's finalizer would swallow Stop

    def has_room() -> bool:
        size = size_of(waiting[0]) + sum(each[0] for each in begun)
        return not begun or (len(begun) < _SENDERS_AT_ONCE and size <= BYTES_AT_ONCE)

    def begin(ticket: Ticket) -> None:
        receiver = Receiver(ticket["parcels"])
        begun.append((size_of(ticket), receiver, pool.submit(receiver.fill, ticket["endpoint"])))

    try:
        while waiting or begun:
            while waiting and has_room():
                begin(waiting.popleft())
            begun[0][2].result()
            yield begun.popleft()[1].unpack(arrival or Arrival({}))
    finally:
        for _, receiver, _ in begun:
            receiver.cancel()
        pool.shutdown(wait=False)
