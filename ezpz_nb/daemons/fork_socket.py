"""The socket of a host's fork server, and the messages on it.

It is in Linux's abstract namespace, so it leaves no file behind, and whoever binds it first is the one to
start the server. Any user can reach such a socket, so both ends check who the other is.
"""

from __future__ import annotations

import json
import os
import socket
import struct
from collections.abc import Sequence

TYPE_CHECKING = False  # as typing.TYPE_CHECKING, whose import would slow the process beside every rank
if TYPE_CHECKING:
    from typing import Any

BACKLOG = 1024
_CREDENTIALS = struct.Struct("iII")  # pid, user and group
_LENGTH = struct.Struct("!I")
_MOST_DESCRIPTORS = 200


def _address(name: str) -> str:
    return f"\0ezpz_nb-fork-{name}"


def listen(name: str) -> socket.socket | None:
    """Return None if another process has the address."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address(name))
    except OSError:
        listener.close()
        return None
    listener.listen(BACKLOG)
    return listener


def connect(name: str) -> socket.socket | None:
    """Return None unless a process of this user listens."""
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(_address(name)) == 0 and is_same_user(connection):
        return connection
    connection.close()
    return None


def _peer(connection: socket.socket) -> tuple[int, ...]:
    return _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )


def peer_pid(connection: socket.socket) -> int:
    return _peer(connection)[0]


def is_same_user(connection: socket.socket) -> bool:
    return _peer(connection)[1] == os.getuid()


def send(connection: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    socket.send_fds(connection, [_LENGTH.pack(len(body))], descriptors)
    connection.sendall(body)


def receive(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raise EOFError if the other end has gone."""
    try:
        header, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, _MOST_DESCRIPTORS)
        (size,) = _LENGTH.unpack(header)
        body = b""
        while len(body) < size and (more := connection.recv(size - len(body))):
            body += more
        return json.loads(body), descriptors
    except (OSError, ValueError, struct.error):
        raise EOFError from None
