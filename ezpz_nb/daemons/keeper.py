"""The process that the launcher starts for each rank: `python -m ezpz_nb.daemons.keeper FOLDER`.

It runs the engine as its child and outlives it. The launcher therefore sees no failure and leaves the
other ranks alone, and the keeper can report how the engine ended and what it last wrote.
"""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import tempfile

from ezpz_nb.job.launch.environment import launcher_rank
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.system.files import END_OF_CELL
from ezpz_nb.system.lifetime import SignalWaiter, adopt_orphans, die_with_parent, reap_children

_POLL_SECONDS = 1.0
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
    lines = text.strip("\n").splitlines()[-_TAIL_LINES:] + frames
    return [line[-_LINE_CHARACTERS:] for line in lines]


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


def main(folder: str) -> None:
    launcher = os.getppid()
    signals = SignalWaiter(signal.SIGTERM, signal.SIGHUP)
    signal.signal(signal.SIGINT, lambda *_: None)
    # MPICH's launcher sends SIGUSR1 when a rank has failed. The engine inherits this setting.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    adopt_orphans()

    # Files, not pipes: a writer that holds the GIL can never block on them, and they survive a crash.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        for file in (out, err):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)  # so that writes follow a truncation
        log = os.dup(1)
        os.set_inheritable(log, True)
        engine = subprocess.Popen(
            [sys.executable, "-m", "ezpz_nb.engine", folder, str(log)],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            close_fds=False,  # MPI finds its launcher through an inherited descriptor
            preexec_fn=die_with_parent,
        )
        write_report(log, "started", engine.pid, rank=launcher_rank(os.environ))
        while not signals.told_to_stop and os.getppid() == launcher:
            code = reap_children().get(engine.pid)
            if code is not None:
                engine.returncode = code
                output = "\n".join([*_last_lines(out.fileno()), *_last_lines(err.fileno())])
                write_report(log, "ended", engine.pid, output, code=code)
            signals.wait(_POLL_SECONDS)

    from ezpz_nb.system.processes import end_descendants  # late, since psutil is slow to import

    end_descendants(os.getpid(), grace=0.5)


if __name__ == "__main__":
    main(sys.argv[1])
