"""Connects this rank to the controller, as an ipyparallel engine. All its private names are used here.

The engine's loops run on side threads, and all requests arrive on its control channel. So requests stay
in order, and the main thread runs only the user's code, as in a script.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ipyparallel.engine.app import IPEngine
from ipyparallel.engine.kernel import IPythonParallelKernel

from ezpz_nb.protocol.errors import StartError
from ezpz_nb.protocol.events import EVENTS, REQUEST, engine_identity
from ezpz_nb.protocol.requests import Message
from ezpz_nb.system.files import ENGINE_CONNECTION, read_if_present

_OVERRIDDEN = ("init_connector", "init_signal", "redirect_output", "register", "load_connection_file")
_CONTROLLER_SECONDS = 24 * 3600  # only --start-timeout limits a start


class _Engine(IPEngine):
    def init_signal(self) -> None:
        """Signals belong to the main thread."""

    def redirect_output(self, iopub_socket: Any) -> None:
        """The outbox captures output."""

    def init_connector(self) -> tuple[Any, Any]:
        connect, tunnel = super().init_connector()
        info = self.connection_info
        # The controller runs no schedulers, and a socket would redial their ports ten times a second.
        unserved = tuple(f":{port}" for port in (info["task"], *info["broadcast"]))

        def connect_if_served(socket: Any, url: str, **options: Any) -> None:
            if not url.endswith(unserved):
                connect(socket, url, **options)

        return connect_if_served, tunnel


def _wait_for_controller(folder: Path) -> dict[str, Any]:
    while True:  # the kernel ends a start that takes too long
        os.listdir(folder)  # NFS otherwise remembers that the file was missing
        if info := read_if_present(folder / ENGINE_CONNECTION):
            return info
        time.sleep(0.02)


class EngineConnection:
    """Receives the kernel's requests and sends this rank's events, both through the controller."""

    def __init__(self, folder: Path, rank: int, shell: Any, log: int) -> None:
        if missing := [name for name in _OVERRIDDEN if not hasattr(IPEngine, name)]:
            raise StartError(f"This ipyparallel has no IPEngine.{missing[0]}: install ipyparallel 9.")
        info = _wait_for_controller(folder)
        self._pid = os.getpid()
        logger = logging.Logger(f"engine {rank}", logging.ERROR)
        logger.addHandler(logging.StreamHandler(os.fdopen(log, "w", closefd=False)))
        options = {
            "id": rank,
            "ident": engine_identity(rank),
            "connection_info_env": json.dumps(info),
            "profile_dir": shell.profile_dir,
            "log": logger,
            "timeout": _CONTROLLER_SECONDS,
            "enable_nanny": False,  # the keeper reports this process's death
            "max_heartbeat_misses": 0,
        }
        IPythonParallelKernel.shell_class = type(shell)
        registered: Future[Any] = Future()
        hide_debugpy = "debugpy" not in sys.modules
        if hide_debugpy:  # ipykernel would import it, for a debugger that no client can connect to
            sys.modules["debugpy"] = None  # type: ignore[assignment]
        threading.Thread(target=self._run, args=(options, registered), name="engine", daemon=True).start()
        self._kernel = registered.result()
        if hide_debugpy:
            del sys.modules["debugpy"]

    @staticmethod
    def _run(options: dict[str, Any], registered: Future[Any]) -> None:
        async def serve() -> None:
            try:
                engine = _Engine(**options)
                engine.load_connection_file()
                await engine.register()
            except BaseException as error:
                registered.set_exception(StartError(f"Could not register with the controller: {error!r}"))
                return
            # ipykernel would send "busy" and "idle" for each request, and nothing reads them.
            engine.kernel._publish_status = lambda *_, **__: None
            registered.set_result(engine.kernel)
            await asyncio.Event().wait()

        asyncio.run(serve())

    def listen(self, handle: Callable[[Message], None]) -> None:
        """Call `handle` on the control thread with each request."""
        self._kernel.control_handlers[REQUEST] = lambda _, __, message: handle(message["content"])

    def send(self, events: bytes) -> None:
        """Send two frames. A Jupyter message has eight, and the controller would encrypt each one again."""
        if os.getpid() == self._pid:  # a forked worker must not touch the socket
            self._kernel.iopub_socket.send_multipart([EVENTS.encode(), events])
