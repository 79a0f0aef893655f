"""The parent of each rank under `ezpz-nb launch`: `python -m ezpz_nb.cli.rank PROGRAM...`.

Launchers differ in what they make of a signal (srun turns SIGTERM into SIGKILL) and of exit codes (hydra
combines their bits). So each rank's parent keeps a line to `ezpz-nb`: signal numbers come down it, the exit
code goes up it, and when it closes the rank and all that it started are ended.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys

from ezpz_nb.cli.script import NOTICE
from ezpz_nb.job.launch.environment import drop_foreign_task, launcher_rank
from ezpz_nb.system.lifetime import adopt_orphans, die_with_parent, reap_children, wake_on_signals

CONTACT = "EZPZ_NB_SUPERVISOR"  # address, port and token
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def keep_alive(line: socket.socket) -> None:
    """Break the line when the other host has been silent for a minute."""
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, option):
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _call(contact: str) -> socket.socket | None:
    try:
        address, port, token = contact.split()
        line = socket.create_connection((address, int(port)), timeout=10)
        line.sendall(f"{token} {launcher_rank(os.environ)}\n".encode())
    except (OSError, ValueError):
        return None
    keep_alive(line)
    return line


def _follow(line: socket.socket, child: subprocess.Popen[bytes], woken: int, notices: socket.socket) -> None:
    """Return when the rank has succeeded, or the line has closed."""
    waiting = select.poll()
    for source in (notices, line, woken):
        waiting.register(source, select.POLLIN)
    ending = False
    # In a launch that is ending it stays, or the launcher would kill the others before they could clean up.
    while child.returncode != 0 or ending:
        for descriptor, _ in waiting.poll():
            numbers = os.read(descriptor, 256)
            if not numbers:
                return
            was_running = child.returncode is None
            if descriptor == woken:
                child.returncode = reap_children().get(child.pid, child.returncode)
                if was_running and child.returncode is not None:
                    line.sendall(f"ended {child.returncode}\n".encode())
            elif descriptor == notices.fileno():
                line.sendall(f"failing {numbers[0]}\n".encode())
            elif was_running:
                for number in numbers:
                    if number in ENDING_SIGNALS and not ending:
                        ending = True
                        notices.sendall(b"ending")
                    os.kill(child.pid, number)


def _start(program: list[str], notice: int) -> subprocess.Popen[bytes]:
    env = dict(os.environ)
    if program[0] != "--":
        os.set_inheritable(notice, True)
        env[NOTICE] = str(notice)
    # MPI finds its launcher through an inherited descriptor.
    return subprocess.Popen(_command(program), env=env, close_fds=False, preexec_fn=die_with_parent)


def _command(program: list[str]) -> list[str]:
    return program[1:] if program[0] == "--" else [sys.executable, "-m", "ezpz_nb.cli.script", *program]


def main(program: list[str]) -> int:
    line = _call(os.environ.pop(CONTACT, ""))
    drop_foreign_task(os.environ, launcher_rank(os.environ), int(os.environ.get("EZPZ_NB_WORLD_SIZE", 0)))
    if line is None:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(_command(program)[0], _command(program))
    # Launchers and schedulers signal the whole process group, so the rank needs no second copy from here.
    woken = wake_on_signals((*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGCHLD))
    adopt_orphans()
    notices, notice = socket.socketpair()
    try:
        child = _start(program, notice.fileno())
    except OSError as error:
        print(
            f"ezpz-nb: {socket.gethostname()} cannot run {error.filename}: {error.strerror}.", file=sys.stderr
        )
        line.sendall(b"ended 127\n")
        return 127
    heard = False
    with contextlib.suppress(OSError):
        _follow(line, child, woken, notices)
        heard = True
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # raises when nothing is left, which spares the import
        from ezpz_nb.system.processes import end_descendants

        end_descendants(os.getpid(), grace=0.5)
    # Zero even after a failure, which `ezpz-nb` has been told of: the launcher would only add noise.
    return 0 if heard else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
