"""The process that the launcher starts for each rank: `python -m ezpz_nb.engine.keeper FOLDER`.

It runs the engine as its child and outlives it. The launcher therefore sees no failure and leaves the
other ranks alone, and somebody is left to say how the engine ended and what it last wrote.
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


def _last_lines(descriptor: int) -> list[str]:
    start = max(0, os.fstat(descriptor).st_size - _READ_BYTES)
    text = os.pread(descriptor, _READ_BYTES, start).rpartition(END_OF_CELL)[2].decode(errors="replace")
    # A crash's dump lists frames from the innermost out. Those past the cell's are the engine's.
    text, crash, dump = (
        text.rpartition("Fatal Python error") if "Fatal Python error" in text else (text, "", "")
    )
    frames = list(filter(None, (crash + dump.partition("Extension modules:")[0]).splitlines()))
    in_cell = [index for index, line in enumerate(frames) if "<ipython-input-" in line]
    frames = frames[: in_cell[0] + 1 if in_cell else _TAIL_LINES]
    if len(frames) > _TAIL_LINES:
        frames[_TAIL_LINES - 1 : -1] = ["  ..."]
    return [line[-300:] for line in (*text.strip("\n").splitlines()[-_TAIL_LINES:], *frames)]


def main(folder: str) -> None:
    launcher = os.getppid()
    signals = SignalWaiter(signal.SIGTERM, signal.SIGHUP)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # hydra's news of a failed rank; the engine inherits this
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

    from ezpz_nb.system.processes import end_descendants

    end_descendants(os.getpid(), grace=0.5)


if __name__ == "__main__":
    main(sys.argv[1])
