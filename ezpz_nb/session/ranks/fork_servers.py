"""The kernel's side of the fork server on its own host, which can outlive a launch and serve the next."""

from __future__ import annotations

import socket
import sys
from dataclasses import dataclass

import psutil

from ezpz_nb.daemons import fork_socket
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.system.files import SETTINGS, read_if_present


@dataclass(frozen=True)
class HeldServer:
    """The server does not exit while this connection is open."""

    name: str
    process: psutil.Process
    connection: socket.socket

    @property
    def is_held(self) -> bool:
        return self.connection.fileno() >= 0

    def release(self) -> None:
        self.connection.close()


def hold(folder: ClusterDir) -> HeldServer | None:
    """Return None if the launch has no fork server on this host."""
    settings = read_if_present(folder.path / SETTINGS) if sys.platform == "linux" else None
    connection = fork_socket.connect(settings["fork_server"]) if settings else None
    if settings is None or connection is None:
        return None
    try:
        return HeldServer(
            settings["fork_server"], psutil.Process(fork_socket.peer_pid(connection)), connection
        )
    except psutil.Error:
        connection.close()
        return None
