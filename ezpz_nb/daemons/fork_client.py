"""Asks this host's fork server for a rank, and starts that server if there is none."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import time

from ezpz_nb.daemons import fork_context, fork_socket

_ATTEMPTS = 5
_RETRY_SECONDS = 0.02


class NotForked(Exception):
    """The rank must start in the ordinary way. The message says why."""


def request_rank(name: str, folder: str) -> socket.socket:
    """Return the connection to the rank's keeper, which ends the rank when this closes."""
    if sys.platform != "linux":
        raise NotForked("forking after torch's import is safe only on Linux")
    if os.environ.get("EZPZ_NB_MPI_FIRST"):
        raise NotForked("this MPI must be loaded before torch")
    descriptors = _inherited_descriptors()
    request = {
        "folder": folder,
        "context": fork_context.current(),
        "variables": {
            name: value for name, value in os.environ.items() if fork_context.is_rank_variable(name)
        },
        "cpus": sorted(os.sched_getaffinity(0)),
        "descriptors": descriptors,
    }
    # The server of an earlier launch exits without an answer if it is out of date. Then a new one is started.
    for _ in range(_ATTEMPTS):
        listener = fork_socket.listen(name)
        connection = fork_socket.connect(name)
        if listener:
            with listener:
                _start_server(listener, folder, descriptors)
        if connection is None:  # another rank has bound the address, and does not listen yet
            time.sleep(_RETRY_SECONDS)
            continue
        if _is_in_another_cgroup(connection):  # the server would refuse too, but only after its imports
            connection.close()
            raise NotForked("it differs from its host's fork server in: cgroup")
        try:
            fork_socket.send(connection, request, descriptors)
            reply, _ = fork_socket.receive(connection)
        except (EOFError, OSError):
            connection.close()
            if listener:
                raise NotForked("the fork server ended while it imported torch") from None
            continue
        if reply["refusal"]:
            connection.close()
            raise NotForked(reply["refusal"])
        return connection
    raise NotForked("no fork server could be reached")


def _is_in_another_cgroup(server: socket.socket) -> bool:
    """Slurm may give each task one. A process that is exiting has left its own, so that does not count."""
    try:
        with open(f"/proc/{fork_socket.peer_pid(server)}/cgroup") as theirs, open("/proc/self/cgroup") as own:
            differs = theirs.read() != own.read()
    except OSError:
        return False
    has_hung_up = bool(select.select([server], [], [], 0)[0])
    return differs and not has_hung_up


def _inherited_descriptors() -> list[int]:
    """Return the launcher's output, and the descriptors through which MPI reaches the launcher."""
    found = [1]
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def _start_server(listener: socket.socket, folder: str, launchers_descriptors: list[int]) -> None:
    """It gets nothing of the launcher's, which would wait for its output and signal its process group."""
    listener.set_inheritable(True)
    actions = [(os.POSIX_SPAWN_CLOSE, each) for each in launchers_descriptors]
    actions += [(os.POSIX_SPAWN_OPEN, standard, os.devnull, os.O_RDWR, 0) for standard in (0, 1, 2)]  # type: ignore[misc]
    command = [sys.executable, "-m", "ezpz_nb.engine", folder, "--fork-server", str(listener.fileno())]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=actions, setpgroup=0)
