"""The near end of the lines that `ezpz_nb.cli.rank` opens, one for each rank."""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import resource
import selectors
import socket
from dataclasses import dataclass

from ezpz_nb.cli.rank import keep_alive

_LONGEST_MESSAGE = 100


@dataclass(frozen=True)
class Ending:
    """`code` is negative for a signal, and None when the line broke with no word."""

    rank: int | None
    code: int | None


@dataclass
class _Line:
    """The state of one rank's connection."""

    unread: bytes = b""
    trusted: bool = False
    rank: int | None = None
    failing: bool = False  # it has said so, and is on its way out
    ended: bool = False


class RankLines:
    """The server that ranks connect to. Each socket is in the selector, with the function that reads it."""

    def __init__(self, address: str, world_size: int, selector: selectors.BaseSelector) -> None:
        _allow_descriptors(world_size + 256)
        self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self._token = os.urandom(16).hex()
        self._selector = selector
        self._lines: dict[socket.socket, _Line] = {}
        self._ending_signal: int | None = None
        self.contact = f"{address} {self._listener.getsockname()[1]} {self._token}"
        self.arrived: list[int | None] = []
        self.ended = 0
        self.failure: Ending | None = None  # the first
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def send_signal(self, number: int, to_latecomers: bool = False) -> None:
        if to_latecomers:
            self._ending_signal = number
        for connection, line in self._lines.items():
            if line.trusted and not line.failing:
                _send(connection, number)

    def close(self) -> None:
        """Hang up, which ends every rank that still runs."""
        for connection in [*self._lines, self._listener]:
            if connection.fileno() >= 0:
                self._drop(connection)

    def _accept(self) -> None:
        with contextlib.suppress(ConnectionError):
            connection, _ = self._listener.accept()
            keep_alive(connection)
            self._lines[connection] = _Line()
            self._selector.register(connection, selectors.EVENT_READ, lambda: self._read(connection))

    def _read(self, connection: socket.socket) -> None:
        line = self._lines[connection]
        try:
            received = connection.recv(_LONGEST_MESSAGE)
        except OSError:
            received = b""
        *messages, line.unread = (line.unread + received).split(b"\n")
        understood = all(self._take(connection, line, message) for message in messages)
        if not received or not understood or len(line.unread) > _LONGEST_MESSAGE:
            if line.trusted and not line.ended:
                self._record(Ending(line.rank, None))
            self._drop(connection)

    def _take(self, connection: socket.socket, line: _Line, message: bytes) -> bool:
        if line.trusted:
            match = re.fullmatch(rb"(failing|ended) (-?[0-9]{1,3})", message)
            if match and not line.ended:
                line.failing = True
                line.ended = match[1] == b"ended"
                self._record(Ending(line.rank, int(match[2])), line.ended)
            return bool(match)
        token, _, rank = message.partition(b" ")
        line.trusted = hmac.compare_digest(token, self._token.encode())
        if line.trusted:
            line.rank = int(rank) if rank.isdigit() else None
            self.arrived.append(line.rank)
            if self._ending_signal:
                _send(connection, self._ending_signal)
        return line.trusted

    def _record(self, ending: Ending, is_over: bool = True) -> None:
        self.ended += is_over
        if self.failure is None and ending.code != 0:
            self.failure = ending

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._lines.pop(connection, None)
        connection.close()


def _send(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        connection.send(bytes([number]))


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
