"""The process that the launcher starts for each rank: `python -m ezpz_nb.daemons.keeper FOLDER`.

A keeper runs the engine as its child and outlives it. The launcher therefore sees no failure and leaves the
other ranks alone, and the keeper can report how the engine ended and what it last wrote.

Where it can, this process has the keeper and the engine forked by the host's fork server, and only waits.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import sys
import time

from ezpz_nb.daemons import fork_client
from ezpz_nb.job.launch.environment import launcher_rank
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.system.files import END_OF_CELL, has_record, read_settings
from ezpz_nb.system.lifetime import (
    LAST_SAVE_SECONDS,
    WARNINGS,
    SignalWaiter,
    adopt_orphans,
    die_with_parent,
    reap_children,
)

_POLL_SECONDS = 1.0
_ENDING_POLL_SECONDS = 0.1
_SIGNALLED = b"T"  # all that a forked keeper's client ever sends
_READ_BYTES = 1 << 16
_TAIL_LINES = 8
_LINE_CHARACTERS = 300
_CRASH = "Fatal Python error"


def _last_lines(descriptor: int) -> list[str]:
    """Return the end of what the engine has written since its last cell, with the top of any crash dump."""
    start = max(0, os.fstat(descriptor).st_size - _READ_BYTES)
    text = os.pread(descriptor, _READ_BYTES, start).rpartition(END_OF_CELL)[2].decode(errors="replace")
    frames = []
    if _CRASH in text:
        text, _, dump = text.rpartition(_CRASH)
        frames = _shorten_dump(_CRASH + dump)
    lines = [line for line in text.split("\n") if line]  # a bar that redraws itself is one line
    return [line[-_LINE_CHARACTERS:] for line in lines[-_TAIL_LINES:] + frames]


def _shorten_dump(dump: str) -> list[str]:
    lines = [line for line in dump.partition("Extension modules:")[0].splitlines() if line]
    # The dump lists frames from the innermost out. Those past the cell's are the engine's.
    in_cell = [index for index, line in enumerate(lines) if "<ipython-input-" in line]
    if not in_cell:
        return lines[:_TAIL_LINES]
    lines = lines[: in_cell[0] + 1]
    if len(lines) > _TAIL_LINES:
        return [*lines[: _TAIL_LINES - 1], "  ...", lines[-1]]
    return lines


def _watch_signals() -> SignalWaiter:
    signal.signal(signal.SIGINT, lambda *_: None)
    return SignalWaiter(signal.SIGTERM, signal.SIGHUP)


def _report_warnings(log: int) -> None:
    """The engine and its workers go on ignoring these signals."""
    for number in WARNINGS:
        signal.signal(number, lambda *_: write_report(log, "warned", os.getpid()))


def _new_output_file() -> int:
    """Files, not pipes: a writer that holds the GIL can never block on them, and they survive a crash."""
    import tempfile  # late, since a process that only waits for a forked keeper does not need it

    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)  # so that writes follow a truncation
    return descriptor


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(1)
    except OSError:
        return b""


class Keeper:
    def __init__(self, client: socket.socket | None = None) -> None:
        """A forked keeper has a connection to the process that the launcher started, and ends with that."""
        self._client = client
        self._parent = os.getppid()
        self._signals = _watch_signals()
        adopt_orphans()
        self._out, self._err = _new_output_file(), _new_output_file()
        self.log = os.dup(1)
        self._engine = 0  # while it runs
        self._has_launcher = True

    def fork_engine(self, first_output: bytes = b"") -> int:
        """Return the engine's pid, or 0 in the engine, whose output goes to the keeper's files."""
        os.write(self._err, first_output)
        self._engine = os.fork()
        if self._engine == 0:
            die_with_parent()
            self._signals.close()
            if self._client:
                self._client.close()
            nothing = os.open(os.devnull, os.O_RDWR)
            for standard, descriptor in enumerate((nothing, self._out, self._err)):
                os.dup2(descriptor, standard)
                os.close(descriptor)
        return self._engine

    def watch(self, folder: str, how: str) -> None:
        """Return when the launch ends, with the engine and all its descendants gone. `how` is for the log."""
        write_report(self.log, "started", self._engine, rank=launcher_rank(os.environ), how=how)
        _report_warnings(self.log)
        while not self._signals.told_to_stop and self._has_launcher:
            self._wait(_POLL_SECONDS)
        if self._is_awaited(folder) and read_settings(folder)["saves_last"]:
            # The signal is not the head's, so the engine ends by itself once it has been saved.
            os.kill(self._engine, signal.SIGTERM)
            deadline = time.monotonic() + LAST_SAVE_SECONDS
            while self._is_awaited(folder) and time.monotonic() < deadline:
                self._wait(_ENDING_POLL_SECONDS)

        from ezpz_nb.system.processes import end_descendants  # late, since psutil is slow to import

        end_descendants(os.getpid(), grace=0.5)

    def _is_awaited(self, folder: str) -> bool:
        """Whether the engine still runs, in a launch that nobody has decided to end."""
        return bool(self._engine) and self._has_launcher and has_record(folder)

    def _wait(self, seconds: float) -> None:
        if not self._signals.wait(seconds, [self._client] if self._client else []):
            self._has_launcher = bool(self._client) or os.getppid() == self._parent
        elif self._client and _receive(self._client) == _SIGNALLED:
            self._signals.told_to_stop = True
        else:
            self._has_launcher = False
        code = reap_children().get(self._engine)
        if code is not None:
            output = "\n".join([*_last_lines(self._out), *_last_lines(self._err)])
            write_report(self.log, "ended", self._engine, output, code=code)
            self._engine = 0


def _wait_for_forked_keeper(connection: socket.socket, launcher: int) -> None:
    signals = _watch_signals()
    _report_warnings(1)
    while not signals.told_to_stop and os.getppid() == launcher:
        if signals.wait(_POLL_SECONDS, [connection]):
            sys.exit("The keeper of a rank was killed.")
        reap_children()  # this process may have started the server
    with contextlib.suppress(OSError):
        connection.send(_SIGNALLED)
        while os.getppid() == launcher and not signals.wait(_ENDING_POLL_SECONDS, [connection]):
            pass
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # this returns when the keeper has ended its rank


def main(folder: str) -> None:
    launcher = os.getppid()
    for number in WARNINGS:  # the fork server and the engine inherit this
        signal.signal(number, signal.SIG_IGN)
    if "SLURM_PROCID" in os.environ:  # Slurm gives this default only to the first task on each host
        os.environ.setdefault("TMPDIR", "/tmp")
    settings = read_settings(folder)
    why_not_forked = settings["why_not_forked"]
    if not why_not_forked:
        try:
            connection = fork_client.request_rank(settings["fork_server"], folder)
        except (fork_client.NotForked, OSError) as error:
            why_not_forked = str(error)
        else:
            _wait_for_forked_keeper(connection, launcher)
            return
    keeper = Keeper()
    if keeper.fork_engine() == 0:
        os.set_inheritable(keeper.log, True)
        os.execv(sys.executable, [sys.executable, "-m", "ezpz_nb.engine", folder, str(keeper.log)])
    keeper.watch(folder, f"not forked, since {why_not_forked}")


if __name__ == "__main__":
    main(sys.argv[1])
