"""The ipyparallel controller in one process: `python -m ezpz_nb.daemons.controller FOLDER IP [KERNEL_IP]`.

The ranks reach it at the first address, and the kernel at the second.
Every use of the controller's private parts is here.
"""

from __future__ import annotations

import gc
import logging
import resource
import socket
import sys
import threading
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ezpz_nb.system import imports

if __name__ == "__main__":
    gc.disable()  # imports make no garbage
    sys.modules["numpy"] = None  # type: ignore[assignment]  # only the task scheduler uses it, and none runs
    imports.defer("jupyter_client")
    imports.defer("ipyparallel")
    # Asking the package for this name would load its client and its launchers.
    vars(sys.modules["ipyparallel"])["Dependency"] = import_module(
        "ipyparallel.controller.dependency"
    ).Dependency

import zmq
from ipyparallel import util
from ipyparallel.controller import app, heartmonitor
from IPython.core.profiledir import ProfileDir
from traitlets.config import Config

from ezpz_nb.protocol.errors import StartError
from ezpz_nb.system.files import read_settings, write_private

HEARTBEAT_SECONDS = 1
MISSED_HEARTBEATS = 12
FIRST_HEARTBEAT_SECONDS = 30
_HEARTBEATS_PER_SECOND = 340  # of all ranks together; each costs the controller about 80 µs
_SLOWEST_HEARTBEAT_SECONDS = 4
_SOCKETS_PER_RANK = 6
_OTHER_DESCRIPTORS = 200
_BACKLOG = 4096  # ranks connect all at once, and one that is turned away waits seconds to try again
_OVERRIDDEN = (
    "next_port",
    "save_connection_dict",
    "launch_broadcast_schedulers",
    "init_hub",
    "init_schedulers",
)


def _bind_with_backlog(listener: zmq.Socket, *arguments: Any, **options: Any) -> Any:
    listener.backlog = _BACKLOG
    return util.bind(listener, *arguments, **options)


class _Controller(app.IPController):
    folder: Path
    _reservations: list[socket.socket] = []

    def next_port(self, pool_name: str = "common") -> int:
        # ipyparallel frees each port a while before it binds it, and another cluster could take it.
        reservation = socket.socket()
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        self._reservations.append(reservation)
        return reservation.getsockname()[1]

    def save_connection_dict(self, fname: str, cdict: dict[str, Any]) -> None:
        write_private(self.folder / fname, cdict)

    def launch_broadcast_schedulers(self, monitor_url: str, children: list[Any]) -> None:
        """Launch none, because requests go straight to each engine."""

    def _report_heart(self, heart: bytes, beats: bool) -> None:
        """Tell the kernel. The hub's own handler would drop a silent engine that may only be frozen."""
        hub = self.hub
        if beats and heart in hub.incoming_registrations:
            hub.finish_registration(heart)  # which sends the notice
            return
        engine = hub.incoming_registrations.get(heart) or hub.engines.get(hub.hearts.get(heart))
        if engine:
            notice = "registration_notification" if beats else "unregistration_notification"
            self.session.send(hub.notifier, notice, content={"id": engine.id, "uuid": engine.uuid})

    def _init_hub_at_once(self) -> None:
        """ipyparallel sleeps for 0.25 s after it opens its database, and this controller has none."""
        sleep = time.sleep
        time.sleep = lambda _: None  # no other thread runs yet
        try:
            self.init_hub()
        finally:
            time.sleep = sleep

    def serve(self) -> None:
        app.Process = threading.Thread  # the heart monitor needs no process of its own
        heartmonitor.bind = _bind_with_backlog  # its sockets have a context of their own
        zmq.Context.instance().setsockopt(zmq.BACKLOG, _BACKLOG)
        self._init_hub_at_once()
        self.init_schedulers()
        # The hub would decode and store a copy of every message. It needs only the heartbeats.
        self.hub.monitor.socket.unsubscribe(b"")
        self.hub.monitor.socket.subscribe(b"heartmonitor")
        self.hub.resubmit.close()
        self.hub.handle_new_heart = partial(self._report_heart, beats=True)
        self.hub.handle_stopped_heart = partial(self._report_heart, beats=False)
        # The heart monitor watches an engine only from its first beat, and a host can vanish before that.
        self.hub._purge_stalled_registration = self.hub.handle_stopped_heart
        self.hub.engine_state_file = ""
        for relay in (*self.children, self.heartmonitor_process):
            relay.start()
        self.loop.start()


def heartbeats(ranks: int) -> tuple[float, int]:
    """Return the seconds between beats and how many may be missed, for about the same total at any size."""
    seconds = min(max(HEARTBEAT_SECONDS, ranks / _HEARTBEATS_PER_SECOND), _SLOWEST_HEARTBEAT_SECONDS)
    silence = (MISSED_HEARTBEATS + 1) * HEARTBEAT_SECONDS
    return seconds, round(silence / seconds) - 1


def _allow_sockets(ranks: int) -> None:
    """Raise the limit on open files. At the usual 1,024, ranks past the 150th would retry for ever."""
    needed = _SOCKETS_PER_RANK * ranks + _OTHER_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        sys.exit(
            f"The controller of {ranks:,} ranks needs {needed:,} open files, and {socket.gethostname()} "
            f"allows {hard:,} (ulimit -Hn): start fewer ranks, or ask the site to raise that limit."
        )
    wanted = 2 * needed  # a rank that reconnects has two connections for a while
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(folder: Path, address: str, for_kernel: str = "127.0.0.1") -> None:
    if not zmq.has("curve"):
        raise StartError("This pyzmq was built without CurveZMQ: install its wheel with pip.")
    if missing := [name for name in _OVERRIDDEN if not hasattr(app.IPController, name)]:
        raise StartError(f"This ipyparallel has no IPController.{missing[0]}: install ipyparallel 9.")
    ranks = read_settings(folder)["world_size"]
    _allow_sockets(ranks)
    config = Config()
    config.TaskScheduler.scheme_name = "none"
    seconds, misses = heartbeats(ranks)
    config.HeartMonitor.max_heartmonitor_misses = misses
    config.HeartMonitor.period = round(1000 * seconds)
    controller = _Controller(
        config=config,
        profile_dir=ProfileDir(location=str(folder / "ipython")),
        db_class="ipyparallel.controller.dictdb.NoDB",
        broadcast_scheduler_depth=0,
        engine_ip=address,
        client_ip=for_kernel,
        location=address,
        registration_timeout=FIRST_HEARTBEAT_SECONDS,
    )
    logging.disable(logging.WARNING)  # the user reads this log, and needs no line about each engine
    controller.folder = folder
    controller.enable_curve = True
    controller.use_threads = True
    gc.freeze()
    gc.enable()
    controller.serve()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
