"""Runs a rank's Python program as `python SCRIPT` or `python -m MODULE` would, and tells of failure at once.

A failed rank's exit is too late to learn of it. By then it has closed its connections, so that its peers fail
too and are taken for the cause; or it waits for them in MPI_Finalize, and never exits.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import runpy
import select
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from ezpz_nb.job.launch.environment import load_mpi_first

NOTICE = "EZPZ_NB_NOTICE_FD"  # to the parent: the exit code goes out, word of the launch's end comes in
COPY = "EZPZ_NB_SCRIPT_COPY"  # the script as it was submitted, which runs under the original's name


def _run(program: list[str]) -> None:
    load_mpi_first(os.environ)
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        return
    sys.argv[:] = program
    path = os.path.abspath(program[0])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    script = sys.modules["__main__"] = ModuleType("__main__")  # stays, for threads and exit handlers
    source = os.environ.pop(COPY, path)
    loader = SourceFileLoader("__main__", source)
    vars(script).update(__file__=path, __loader__=loader, __builtins__=sys.modules["builtins"])
    exec(compile(loader.get_data(source), source, "exec", dont_inherit=True), vars(script))


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and any(trace.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
        trace = trace.tb_next
    return trace


def _exit_code(program: list[str]) -> int:
    try:
        _run(program)
        return 0
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = _without_own_frames(error.__traceback__)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
        sys.excepthook(type(error), error, trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1


def _leave_mpi(failed: bool, notice: int) -> None:
    """In a launch that is ending, MPI_Finalize would never return and MPI_Abort would cut peers short."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if hasattr(mpi, "_set_abort_status"):  # the public function cannot take an abort back
        mpi._set_abort_status(0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Python handler cannot run during MPI_Finalize
    told = select.poll()
    told.register(notice, select.POLLIN)
    if not failed and not told.poll(0):
        mpi.Finalize()


def main(program: list[str]) -> int:
    if NOTICE not in os.environ:  # nobody is listening, so the launcher must learn of a failure by itself
        return _exit_code(program)
    pid, notice, code = os.getpid(), int(os.environ.pop(NOTICE)), 0
    os.set_inheritable(notice, False)
    with contextlib.suppress(ImportError):
        import mpi4py

        mpi4py.rc.finalize = False

    atexit.register(lambda: _leave_mpi(code != 0, notice) if os.getpid() == pid else None)
    code = _exit_code(program)
    if code and os.getpid() == pid:
        with contextlib.suppress(OSError):
            os.write(notice, bytes([code]))
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
