"""Takes mpiexec's place: `python -m benchmarks.stand_ins.launcher -n N COMMAND... FOLDER`.

Each stand-in registers as ipyparallel's engine does, with the same six encrypted connections.
"""

from __future__ import annotations

import functools
import os
import queue
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.session import Session

from benchmarks.stand_ins.rank import Rank
from ezpz_nb.protocol import events
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.system.files import ENGINE_CONNECTION, read_if_present
from ezpz_nb.system.lifetime import die_with_parent

_RANKS_A_PROCESS = 128
_POLL_MILLISECONDS = 100


class _Process:
    """One thread serves all of its stand-ins. Those that wait in a push have threads of their own."""

    def __init__(self, info: dict[str, Any], ranks: range, size: int) -> None:
        self._info, self._size = info, size
        self._session = Session(key=info["key"].encode(), signature_scheme=info["signature_scheme"])
        self._context, self._keys, self._poller = zmq.Context(), zmq.curve_keypair(), zmq.Poller()
        self._readers: dict[Any, Callable[[], None]] = {}
        self._sockets: list[zmq.Socket] = []
        self._iopub: dict[int, zmq.Socket] = {}
        self._from_threads: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe()
        self._on_readable(self._woken, self._send_for_thread)
        report = functools.partial(write_report, 1)
        self._ranks = [Rank(rank, size, functools.partial(self._send, rank), report) for rank in ranks]
        for rank in self._ranks:
            registrar = self._connect(rank, zmq.DEALER, "registration")
            content = {"uuid": events.engine_identity(rank.rank), "id": rank.rank}
            self._session.send(registrar, "registration_request", content)
            self._on_readable(registrar, functools.partial(self._complete_registration, rank, registrar))

    def serve(self) -> None:
        while True:
            for socket, _ in self._poller.poll(_POLL_MILLISECONDS):
                self._readers[socket]()
            now = time.monotonic()
            for rank in self._ranks:
                rank.tick(now)

    def _connect(self, rank: Rank, kind: int, channel: str) -> zmq.Socket:
        self._sockets.append(socket := self._context.socket(kind))
        socket.identity, socket.sndhwm = events.engine_identity(rank.rank).encode(), 0
        socket.curve_publickey, socket.curve_secretkey = self._keys
        socket.curve_serverkey = self._info["curve_serverkey"].encode()
        socket.connect(f"{self._info['interface']}:{self._info[channel]}")
        return socket

    def _on_readable(self, socket: Any, read: Callable[[], None]) -> None:
        self._poller.register(socket, zmq.POLLIN)
        self._readers[socket] = read

    def _content(self, socket: zmq.Socket) -> Any:
        """The signature is checked, and only the content is decoded."""
        signature, *frames = self._session.feed_identities(socket.recv_multipart())[1]
        assert signature == self._session.sign(frames[:4])
        return self._session.unpack(frames[3])

    def _complete_registration(self, rank: Rank, registrar: zmq.Socket) -> None:
        reply = self._content(registrar)
        assert (reply["status"], reply["id"]) == ("ok", rank.rank), reply
        self._poller.unregister(registrar)
        self._connect(rank, zmq.ROUTER, "mux")
        self._iopub[rank.rank] = self._connect(rank, zmq.XPUB, "iopub")
        control = self._connect(rank, zmq.ROUTER, "control")
        self._on_readable(control, lambda: rank.take(self._content(control)))
        ping, pong = self._connect(rank, zmq.SUB, "hb_ping"), self._connect(rank, zmq.DEALER, "hb_pong")
        ping.subscribe(b"")

        def beat() -> None:
            message = ping.recv()
            if rank.is_alive:
                pong.send(message)

        self._on_readable(ping, beat)
        rank.note_registered()

    def _send(self, rank: int, data: bytes) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._from_threads.put((rank, data))
            os.write(self._wake, b".")
        elif rank in self._iopub:
            self._iopub[rank].send_multipart([events.EVENTS.encode(), data])

    def _send_for_thread(self) -> None:
        os.read(self._woken, 1)
        self._send(*self._from_threads.get())


def main(size: int, folder: Path) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    while not (info := read_if_present(folder / ENGINE_CONNECTION)):
        time.sleep(0.02)
    for first in range(0, size, _RANKS_A_PROCESS):
        if not os.fork():
            die_with_parent()
            _Process(info, range(size)[first : first + _RANKS_A_PROCESS], size).serve()
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))


if __name__ == "__main__":
    if sys.argv[1] == "-n":  # and not the kernel's question about the version
        main(int(sys.argv[2]), Path(sys.argv[-1]))
