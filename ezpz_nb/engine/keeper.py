"""The process that the launcher starts for each rank: `python -m ezpz_nb.engine.keeper FOLDER`.

It runs the engine as its child and outlives it. The launcher therefore sees no failure and leaves the
other ranks alone, and somebody is left to say how the engine ended and what it last wrote.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time

from ezpz_nb.job import launcher_rank
from ezpz_nb.protocol.lifetime import adopt_orphans, die_with_parent, reap_children
from ezpz_nb.protocol.reports import write_report

_POLL_SECONDS = 0.2
_TAIL_BYTES = 1500


def _tail(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - _TAIL_BYTES)
    text = os.pread(descriptor, _TAIL_BYTES, start).decode(errors="replace")
    return (text.partition("\n")[2] or text if start else text).strip("\n")


def main(folder: str) -> None:
    launcher = os.getppid()
    stop_signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: stop_signals.append(number))
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # hydra's news of a failed rank; the engine inherits this
    adopt_orphans()

    # Files, not pipes: a writer that holds the GIL can never block on them, and they survive a crash.
    with tempfile.TemporaryFile("a+b") as out, tempfile.TemporaryFile("a+b") as err:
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
        while not stop_signals and os.getppid() == launcher:
            code = reap_children().get(engine.pid)
            if code is not None:
                engine.returncode = code
                output = "\n".join(filter(None, (_tail(out.fileno()), _tail(err.fileno()))))
                write_report(log, "ended", engine.pid, output, code=code)
            time.sleep(_POLL_SECONDS)

    from ezpz_nb.job.processes import end_processes, process_tree

    end_processes(process_tree(os.getpid())[1:], grace=0.5)


if __name__ == "__main__":
    main(sys.argv[1])
