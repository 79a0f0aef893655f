"""Carries parcels over a socket of their own, so that the controller never holds or copies them.

The sender listens and hands out a ticket; each receiver asks for a few chunks at a time. On one machine
the socket is a file in a private folder. Across hosts it is CurveZMQ with a key that is used once, and
that reaches the receiver only through the controller's encrypted channel.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import zmq

from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.replies import Ticket
from ezpz_nb.transfer import tensors
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.packing import Parcel, blaming, check_room, unpack

_CHUNK_BYTES = 1 << 21
_CHUNKS_IN_FLIGHT = 4
_SILENCE_SECONDS = 30
_REDIAL_MILLISECONDS = 20
_REFUSALS = 30  # in a row, after which the sender is gone; a busy one may refuse a few
_ASK = struct.Struct("!QQ")  # piece, offset
_MAX_SOCKET_FOLDER = 70  # a Unix socket's path holds about 100 bytes


class Offer:
    """Serves parcels until it is closed. With no `address`, only this user on this machine can fetch."""

    def __init__(self, parcels: Sequence[Parcel], address: str | None) -> None:
        self._pieces = [piece for one in parcels for piece in (one.body, *one.buffers, *one.storages)]
        self._context = zmq.Context()
        self._folder = key = None
        socket = self._context.socket(zmq.ROUTER)
        socket.linger, socket.backlog = 0, 4096
        if address is None:
            try:
                parent = None if len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER else "/tmp"
                self._folder = tempfile.mkdtemp(prefix="ezpz_nb-", dir=parent)
                socket.bind(f"ipc://{os.path.join(self._folder, 'socket')}")
            except (OSError, zmq.ZMQError) as error:
                socket.close()
                self.close()
                raise UsageError(
                    f"Variables move through a socket in $TMPDIR, and none can be made ({error.strerror}): "
                    "see that the folder exists and has room. Nothing was changed."
                ) from None
        else:
            key, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_server = True
            socket.bind(f"tcp://{address}:*")
        self.ticket: Ticket = {
            "url": socket.getsockopt_string(zmq.LAST_ENDPOINT),
            "key": key.decode() if key else None,
            "parcels": [
                [one.name, len(one.body), list(map(len, one.buffers)), list(map(len, one.storages))]
                for one in parcels
            ],
        }
        threading.Thread(target=self._serve, args=(socket,), name="offer", daemon=True).start()

    def _serve(self, socket: zmq.Socket) -> None:
        try:
            while True:
                receiver, ask = socket.recv_multipart()
                piece, offset = _ASK.unpack(ask)
                chunk = self._pieces[piece][offset : offset + _CHUNK_BYTES]
                socket.send_multipart([receiver, chunk], copy=False)
        except zmq.ContextTerminated:
            pass
        finally:
            socket.close()

    def close(self) -> None:
        self._context.term()
        self._pieces = []
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def _dealer() -> Iterator[tuple[zmq.Socket, zmq.Socket]]:
    """Yield a socket, and another that gets a message whenever the first is refused a connection."""
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
    with socket, socket.get_monitor_socket(zmq.EVENT_CONNECT_RETRIED, f"inproc://{uuid.uuid4()}") as refusals:
        try:
            yield socket, refusals
        finally:
            socket.disable_monitor()  # a report that nobody can take would block the context's thread


def _await_chunk(socket: zmq.Socket, refusals: zmq.Socket) -> None:
    for _ in range(_REFUSALS):
        ready = zmq.select([socket, refusals], [], [], _SILENCE_SECONDS)[0]
        if socket in ready:
            return
        if not ready:
            raise EzpzError(f"The sender was silent for {_SILENCE_SECONDS} s. Nothing was changed.")
        refusals.recv_multipart()
    raise EzpzError("The sender has gone, or cannot be reached. Nothing was changed.")


def _fill(ticket: Ticket, pieces: list[memoryview]) -> None:
    def chunks() -> Iterator[tuple[int, int]]:
        for index, piece in enumerate(pieces):
            yield from ((index, offset) for offset in range(0, len(piece), _CHUNK_BYTES))

    with _dealer() as (socket, refusals):
        socket.linger, socket.reconnect_ivl = 0, _REDIAL_MILLISECONDS
        if ticket["key"]:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = ticket["key"].encode()
        socket.connect(ticket["url"])
        asked: deque[tuple[int, int]] = deque()

        def receive() -> None:
            _await_chunk(socket, refusals)
            index, offset = asked.popleft()
            chunk = socket.recv(copy=False).buffer
            pieces[index][offset : offset + len(chunk)] = chunk

        for chunk in chunks():
            socket.send(_ASK.pack(*chunk))
            asked.append(chunk)
            if len(asked) == _CHUNKS_IN_FLIGHT:
                receive()
        while asked:
            receive()


def fetch(ticket: Ticket, sharers: int = 1, arrival: Arrival | None = None) -> dict[str, Any]:
    """Return the offered variables by name. `sharers` processes on this host are fetching them."""
    needed = 0
    for name, body, buffers, storages in ticket["parcels"]:
        needed += sharers * (2 * body + sum(buffers) + sum(storages))
        check_room(name, needed)
    landing, pieces = {}, []
    for name, body_size, buffer_sizes, storage_sizes in ticket["parcels"]:
        with blaming(name, "received"):
            body, *buffers = map(bytearray, (body_size, *buffer_sizes))
            storages = list(map(tensors.new_storage, storage_sizes))
        landing[name] = (body, buffers, storages)
        pieces += [
            memoryview(body),
            *(memoryview(buffer) for buffer in buffers),
            *map(tensors.view_of, storages),
        ]
    # On this thread, the finalizer of a zmq.Frame would swallow Stop. The other ends when the sender closes.
    pool = ThreadPoolExecutor(1, "fetch")
    filled = pool.submit(_fill, ticket, pieces)
    pool.shutdown(wait=False)
    filled.result()
    return unpack(landing, arrival or Arrival({}))
