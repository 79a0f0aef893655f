"""Carries packed variables over sockets of their own, so that the controller never holds or copies them.

A receiver asks for a few chunks at a time, and reads them into the memory that its variables will have.
From there it serves its children in the tree of a push, each chunk as soon as it has come.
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
from ezpz_nb.protocol.replies import Download, Endpoint
from ezpz_nb.transfer import sockets
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.packing import PackedVariable, check_room, naming_errors
from ezpz_nb.transfer.unpacking import ReceivedVariable, unpack

_CHUNK_BYTES = 1 << 21
_BYTES_IN_FLIGHT = 4 * _CHUNK_BYTES
_CHUNKS_IN_FLIGHT = 64
_SENDERS_AT_ONCE = 8
BYTES_AT_ONCE = 1 << 26  # of several senders together
_SILENCE_SECONDS = 30
_CANCEL_MILLISECONDS = 200
_REFUSALS = 30  # a busy sender may refuse a few connections; after this many it counts as gone
# A request for a chunk: the number of a piece, and an offset in it. Requests sort as their chunks do.
_ASK = struct.Struct("!QQ")
_DONE = b""


def sizes_of(packed: Sequence[PackedVariable]) -> list[Any]:
    """Return what a receiver must know to make room."""
    return [
        [one.name, len(one.body), list(map(len, one.buffers)), list(map(len, one.storages))] for one in packed
    ]


def _chunk(pieces: Sequence[memoryview], ask: bytes) -> memoryview:
    piece, offset = _ASK.unpack(ask)
    return pieces[piece][offset : offset + _CHUNK_BYTES]


def _new_socket(context: zmq.Context[Any], kind: int) -> zmq.Socket:
    socket: zmq.Socket = context.socket(kind)
    socket.linger = 0
    return socket


class Server:
    """Serves packed variables until it is closed. Call `listen` or `dial`, once."""

    def __init__(self, packed: Sequence[PackedVariable]) -> None:
        self._pieces = [piece for one in packed for piece in (one.body, *one.buffers, *one.storages)]
        self._sizes = sizes_of(packed)
        self._context = zmq.Context()
        self._endpoint: Endpoint | None = None

    def listen(self, address: str | None) -> Download:
        socket = _new_socket(self._context, zmq.ROUTER)
        try:
            self._endpoint = sockets.listen(socket, address)
        finally:
            self._start(socket)
        return {"endpoint": self._endpoint, "sizes": self._sizes}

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
    """Receives packed variables into memory that it allocates first."""

    def __init__(self, sizes: Sequence[Any], ranks_on_host: int = 1) -> None:
        needed = 0
        for name, body_size, buffer_sizes, storage_sizes in sizes:
            # Unpickling copies what is in the body.
            needed += ranks_on_host * (2 * body_size + sum(buffer_sizes) + sum(storage_sizes))
            check_room(name, needed)
        self._variables: dict[str, ReceivedVariable] = {}
        self._pieces: list[memoryview] = []
        for name, body_size, buffer_sizes, storage_sizes in sizes:
            with naming_errors(name, "received"):
                body, *buffers = map(bytearray, (body_size, *buffer_sizes))
                self._pieces += map(memoryview, (body, *buffers))
                storages = [self._add_storage(size) for size in storage_sizes]
            self._variables[name] = ReceivedVariable(body, buffers, storages)
        self.names = list(self._variables)
        self._to_ask = deque(
            _ASK.pack(index, offset)
            for index, piece in enumerate(self._pieces)
            for offset in range(0, len(piece), _CHUNK_BYTES)
        )
        self._asked: deque[bytes] = deque()
        self._bytes_in_flight = 0
        self._refusals = 0
        self._is_cancelled = False
        self._endpoints: list[Endpoint] = []
        self._sockets: tuple[zmq.Socket, zmq.Socket] | None = None
        self._outlet: zmq.Socket | None = None

    def _add_storage(self, size: int) -> Any:
        from ezpz_nb.state.tensors import memory_of, new_storage  # only now does the receiver need torch

        storage = new_storage(size)
        self._pieces.append(memory_of(storage))
        return storage

    def listen_for_sender(self, address: str | None) -> Endpoint:
        self._endpoints.append(sockets.listen(self._inlet()[0], address))
        return self._endpoints[-1]

    def listen_for_children(self, address: str | None) -> Endpoint:
        self._outlet = _new_socket(zmq.Context.instance(), zmq.ROUTER)
        self._endpoints.append(sockets.listen(self._outlet, address))
        return self._endpoints[-1]

    def fill(self, source: Endpoint | None, sender: str = "The sender", children: Sequence[int] = ()) -> None:
        """Return once this process and `children` have every byte. With no `source`, the sender dials."""
        try:
            if source:
                sockets.dial(self._inlet()[0], source)
            self._fill(sender, children)
        finally:
            self.close()

    def unpack(self, arrival: Arrival) -> dict[str, Any]:
        """Only after `fill`: unpickling runs the user's code, which may write to what children still read."""
        return unpack(self._variables, arrival)

    def cancel(self) -> None:
        """Make `fill` raise. Any thread may call it."""
        self._is_cancelled = True

    def close(self) -> None:
        if self._sockets:
            self._sockets[0].disable_monitor()  # an event that nobody reads would block the context
            for socket in self._sockets:
                socket.close()
        if self._outlet:
            self._outlet.close()
        while self._endpoints:
            sockets.remove(self._endpoints.pop())
        self._sockets = None
        self._outlet = None
        self._pieces = []

    def _inlet(self) -> tuple[zmq.Socket, zmq.Socket]:
        """Return a socket, and another that hears when the first is refused a connection or loses it."""
        if not self._sockets:
            socket = _new_socket(zmq.Context.instance(), zmq.DEALER)
            events = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
            self._sockets = socket, socket.get_monitor_socket(events, f"inproc://{uuid.uuid4()}")
        return self._sockets

    def _fill(self, sender: str, children: Sequence[int]) -> None:
        (inlet, monitor), outlet = self._inlet(), self._outlet
        poller, heard_at = zmq.Poller(), time.monotonic()
        if outlet:
            poller.register(outlet, zmq.POLLIN)
        wanted: dict[bytes, deque[bytes]] = {}  # for each child, its requests for chunks that have not come
        done: set[bytes] = set()
        while (is_filling := self._next() is not None) or len(done) < len(children):
            read = zmq.POLLIN if is_filling else 0
            write = zmq.POLLOUT if self._may_ask() else 0
            poller.register(inlet, read | write)
            poller.register(monitor, read)
            ready = dict(poller.poll(_CANCEL_MILLISECONDS))
            if self._is_cancelled:
                raise EzpzError("The transfer was given up. Nothing was changed.")
            if ready.get(inlet, 0) & zmq.POLLIN:
                self._receive(inlet, sender)
            elif monitor in ready:
                self._note_failure(monitor, sender)
            if ready.get(inlet, 0) & zmq.POLLOUT:
                self._ask(inlet)
            if outlet and outlet in ready:
                child, ask = outlet.recv_multipart()
                if ask == _DONE:
                    done.add(child)
                else:
                    wanted.setdefault(child, deque()).append(ask)
            if outlet:
                self._pass_on(outlet, wanted)
            if inlet in ready or outlet in ready:
                heard_at = time.monotonic()
            elif time.monotonic() > heard_at + _SILENCE_SECONDS:
                raise _silence(sender if is_filling else f"A receiver ({name_ranks(children)})")

    def _next(self) -> bytes | None:
        """Return the first chunk that has not come."""
        waiting = self._asked or self._to_ask
        return waiting[0] if waiting else None

    def _may_ask(self) -> bool:
        has_room = self._bytes_in_flight < _BYTES_IN_FLIGHT and len(self._asked) < _CHUNKS_IN_FLIGHT
        return has_room and bool(self._to_ask)

    def _ask(self, inlet: zmq.Socket) -> None:
        while self._may_ask() and _try_to_send(inlet, self._to_ask[0]):
            self._asked.append(self._to_ask.popleft())
            self._bytes_in_flight += len(_chunk(self._pieces, self._asked[-1]))

    def _receive(self, inlet: zmq.Socket, sender: str) -> None:
        ask, chunk = inlet.recv(), inlet.recv(copy=False).buffer
        if not self._asked or ask != self._asked[0]:  # the connection was made again, and chunks were lost
            raise _gone(sender)
        _chunk(self._pieces, ask)[:] = chunk
        self._asked.popleft()
        self._bytes_in_flight -= len(chunk)
        if self._next() is None:
            inlet.linger = 1000 * _SILENCE_SECONDS
            _try_to_send(inlet, _DONE)

    def _note_failure(self, monitor: zmq.Socket, sender: str) -> None:
        self._refusals += 1
        event = parse_monitor_message(monitor.recv_multipart())["event"]
        if event == zmq.EVENT_DISCONNECTED or self._refusals >= _REFUSALS:
            raise _gone(sender)

    def _pass_on(self, outlet: zmq.Socket, wanted: dict[bytes, deque[bytes]]) -> None:
        missing = self._next()
        for child, asks in wanted.items():
            while asks and (missing is None or asks[0] < missing):
                ask = asks.popleft()
                outlet.send_multipart([child, ask, _chunk(self._pieces, ask)], copy=False)


def _try_to_send(socket: zmq.Socket, message: bytes) -> bool:
    """A blocking send would wait for ever if the peer has just gone."""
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


def size_of(download: Download) -> int:
    return sum(body + sum(buffers) + sum(storages) for _, body, buffers, storages in download["sizes"])


def fetch(
    downloads: Sequence[Download], arrival: Arrival | None = None
) -> Generator[dict[str, Any], None, None]:
    """Yield each sender's variables by name, in order. Small offers are fetched several at a time."""
    waiting = deque(downloads)
    begun: deque[tuple[int, Receiver, Future[None]]] = deque()  # each with its size
    # Even one download gets a thread. On the main thread, the finalizer of a zmq.Frame could swallow Stop.
    pool = ThreadPoolExecutor(_SENDERS_AT_ONCE, "fetch")

    def has_room() -> bool:
        total = size_of(waiting[0]) + sum(size for size, _, _ in begun)
        return not begun or (len(begun) < _SENDERS_AT_ONCE and total <= BYTES_AT_ONCE)

    def begin(download: Download) -> None:
        receiver = Receiver(download["sizes"])
        begun.append((size_of(download), receiver, pool.submit(receiver.fill, download["endpoint"])))

    try:
        while waiting or begun:
            while waiting and has_room():
                begin(waiting.popleft())
            _, receiver, filling = begun[0]
            filling.result()
            begun.popleft()
            values = receiver.unpack(arrival or Arrival({}))
            del receiver  # it holds the pickles, which the caller does not need
            yield values
            del values
    finally:
        for _, receiver, _ in begun:
            receiver.cancel()
        pool.shutdown(wait=False)
