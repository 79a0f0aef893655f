"""The server in `ezpz-nb launch` to which each rank's parent process, `ezpz_nb.cli.rank`, connects."""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import resource
import selectors
import socket
from dataclasses import dataclass

from ezpz_nb.cli.rank import enable_tcp_keepalive

_LONGEST_MESSAGE = 100


@dataclass(frozen=True)
class RankExit:
    """How a rank ended. `code` is negative for a signal, and None if the connection just broke."""

    rank: int | None
    code: int | None


@dataclass
class _ConnectionState:
    """What the server knows of one rank's connection."""

    unread: bytes = b""
    authenticated: bool = False
    rank: int | None = None
    failing: bool = False  # the rank has reported a failure, and is about to exit
    ended: bool = False


class RankConnections:
    """Accepts the ranks' connections. Each socket is registered in the selector with its read callback."""

    def __init__(self, address: str, world_size: int, selector: selectors.BaseSelector) -> None:
        _raise_open_file_limit(world_size + 256)
        self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self._token = os.urandom(16).hex()
        self._selector = selector
        self._states: dict[socket.socket, _ConnectionState] = {}
        self._ending_signal: int | None = None
        self.address_and_token = f"{address} {self._listener.getsockname()[1]} {self._token}"
        self.connected: list[int | None] = []  # the ranks that have connected
        self.ended = 0  # how many ranks have ended
        self.failure: RankExit | None = None  # the first failure
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def send_signal(self, number: int, also_to_later_ranks: bool = False) -> None:
        if also_to_later_ranks:
            self._ending_signal = number
        for connection, state in self._states.items():
            if state.authenticated and not state.failing:
                _send_signal(connection, number)

    def close(self) -> None:
        """Close every connection. A rank's parent process then ends its rank, if that still runs."""
        for connection in [*self._states, self._listener]:
            if connection.fileno() >= 0:
                self._drop(connection)

    def _accept(self) -> None:
        with contextlib.suppress(ConnectionError):
            connection, _ = self._listener.accept()
            enable_tcp_keepalive(connection)
            self._states[connection] = _ConnectionState()
            self._selector.register(connection, selectors.EVENT_READ, lambda: self._read(connection))

    def _read(self, connection: socket.socket) -> None:
        state = self._states[connection]
        try:
            received = connection.recv(_LONGEST_MESSAGE)
        except OSError:
            received = b""
        *messages, state.unread = (state.unread + received).split(b"\n")
        understood = all(self._handle_message(connection, state, message) for message in messages)
        if not received or not understood or len(state.unread) > _LONGEST_MESSAGE:
            if state.authenticated and not state.ended:
                self._record(RankExit(state.rank, None), has_ended=True)
            self._drop(connection)

    def _handle_message(self, connection: socket.socket, state: _ConnectionState, message: bytes) -> bool:
        """Return whether the message was valid. A connection's first message must be its token and rank."""
        if state.authenticated:
            match = re.fullmatch(rb"(failing|ended) (-?[0-9]{1,3})", message)
            if match and not state.ended:
                state.failing = True
                state.ended = match[1] == b"ended"
                self._record(RankExit(state.rank, int(match[2])), has_ended=state.ended)
            return bool(match)
        token, _, rank = message.partition(b" ")
        state.authenticated = hmac.compare_digest(token, self._token.encode())
        if state.authenticated:
            state.rank = int(rank) if rank.isdigit() else None
            self.connected.append(state.rank)
            if self._ending_signal:
                _send_signal(connection, self._ending_signal)
        return state.authenticated

    def _record(self, rank_exit: RankExit, has_ended: bool) -> None:
        if has_ended:
            self.ended += 1
        if self.failure is None and rank_exit.code != 0:
            self.failure = rank_exit

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._states.pop(connection, None)
        connection.close()


def _send_signal(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        connection.send(bytes([number]))


def _raise_open_file_limit(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A negative limit means that there is none.
    if 0 <= soft < count:
        new_soft = count if hard < 0 else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft, hard))
