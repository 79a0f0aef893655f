"""The parent process of each rank under `ezpz-nb launch`: `python -m ezpz_nb.cli.rank PROGRAM...`.

Launchers differ in how they treat signals (srun turns SIGTERM into SIGKILL) and exit codes (hydra combines
their bits). So this process bypasses the launcher with a TCP connection to `ezpz-nb`. It receives signal
numbers, and sends the rank's exit code. When the connection closes, it ends the rank and its descendants.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time

from ezpz_nb.cli.script import PARENT_SOCKET_VARIABLE
from ezpz_nb.job.launch.environment import drop_foreign_task, launcher_rank
from ezpz_nb.system.lifetime import adopt_orphans, die_with_parent, reap_children, wake_on_signals

SERVER_VARIABLE = "EZPZ_NB_SUPERVISOR"  # holds the server's address, port and token
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_FOR_PEERS = 1.5


def enable_tcp_keepalive(connection: socket.socket) -> None:
    """Break the connection when the other host has been silent for a minute."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _connect(address_and_token: str) -> socket.socket | None:
    try:
        address, port, token = address_and_token.split()
        connection = socket.create_connection((address, int(port)), timeout=10)
        connection.sendall(f"{token} {launcher_rank(os.environ)}\n".encode())
    except (OSError, ValueError):
        return None
    enable_tcp_keepalive(connection)
    return connection


def _supervise(
    connection: socket.socket, child: subprocess.Popen[bytes], signal_fd: int, child_socket: socket.socket
) -> None:
    """Relay signals and exit codes. Return when the rank has succeeded, or the connection has closed."""
    poller = select.poll()
    for source in (child_socket, connection, signal_fd):
        poller.register(source, select.POLLIN)
    ending = False
    # Once the launch is ending, wait for the connection to close. If this process exited first, the launcher
    # would kill the other ranks before they could clean up.
    while child.returncode != 0 or ending:
        for descriptor, _ in poller.poll():
            received = os.read(descriptor, 256)
            if not received:
                return
            was_running = child.returncode is None
            if descriptor == signal_fd:
                child.returncode = reap_children().get(child.pid, child.returncode)
                if was_running and child.returncode is not None:
                    connection.sendall(f"ended {child.returncode}\n".encode())
            elif descriptor == child_socket.fileno():  # the rank has failed, and sent its exit code
                connection.sendall(f"failing {received[0]}\n".encode())
            elif was_running:  # `ezpz-nb` sent signal numbers
                for number in received:
                    if number in ENDING_SIGNALS and not ending:
                        ending = True
                        child_socket.sendall(b"ending")
                    os.kill(child.pid, number)


def _start(program: list[str], childs_end: int) -> subprocess.Popen[bytes]:
    env = dict(os.environ)
    if program[0] != "--":
        os.set_inheritable(childs_end, True)
        env[PARENT_SOCKET_VARIABLE] = str(childs_end)
    # close_fds is off, because MPI finds its launcher through an inherited descriptor.
    return subprocess.Popen(_command(program), env=env, close_fds=False, preexec_fn=die_with_parent)


def _command(program: list[str]) -> list[str]:
    return program[1:] if program[0] == "--" else [sys.executable, "-m", "ezpz_nb.cli.script", *program]


def main(program: list[str]) -> int:
    connection = _connect(os.environ.pop(SERVER_VARIABLE, ""))
    drop_foreign_task(os.environ, launcher_rank(os.environ), int(os.environ.get("EZPZ_NB_WORLD_SIZE", 0)))
    if connection is None:  # perhaps a firewall: run the program anyway, and leave signals to the launcher
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(_command(program)[0], _command(program))
    # Catch these signals but do not relay them: launchers and schedulers signal the whole process group.
    signal_fd = wake_on_signals((*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGCHLD))
    adopt_orphans()
    child_socket, childs_end = socket.socketpair()
    try:
        child = _start(program, childs_end.fileno())
    except OSError as error:
        print(
            f"ezpz-nb: {socket.gethostname()} cannot run {error.filename}: {error.strerror}.", file=sys.stderr
        )
        connection.sendall(b"ended 127\n")
        return 127
    reported = False
    with contextlib.suppress(OSError):
        _supervise(connection, child, signal_fd, child_socket)
        reported = True
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # raises if there are no children, which saves the slow import below
        from ezpz_nb.system.processes import end_descendants

        end_descendants(os.getpid(), grace=0.5)
    if child.returncode is None:
        # The rank was cut off. Once this process exits, MPICH's launcher kills the parents of the other
        # ranks, which must first have had time to end their own descendants.
        time.sleep(_SECONDS_FOR_PEERS)
    # Exit with 0 even after a failure: `ezpz-nb` knows of it already, and the launcher would only add noise.
    return 0 if reported else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
