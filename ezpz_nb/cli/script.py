"""Runs a rank's program as `python SCRIPT` or `python -m MODULE` would, and reports a failure at once.

Waiting for a failed rank to exit is too slow. By then it has closed its connections, so its peers fail too
and may be mistaken for the cause. Or it waits for them in MPI_Finalize, and never exits.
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

# Holds the descriptor of a socket to the parent, `ezpz_nb.cli.rank`. This process writes its exit code there,
# and the parent writes when the launch is ending.
PARENT_SOCKET_VARIABLE = "EZPZ_NB_NOTICE_FD"
# Holds the path of a copy of the script, made when its job was submitted. It runs under the original's name.
COPY = "EZPZ_NB_SCRIPT_COPY"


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
    script = ModuleType("__main__")
    sys.modules["__main__"] = script  # never restored, since threads and exit handlers may still need it
    source = os.environ.pop(COPY, path)
    loader = SourceFileLoader("__main__", source)
    vars(script).update(__file__=path, __loader__=loader, __builtins__=sys.modules["builtins"])
    exec(compile(loader.get_data(source), source, "exec", dont_inherit=True), vars(script))


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and any(trace.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
        trace = trace.tb_next
    return trace


def _run_for_exit_code(program: list[str]) -> int:
    try:
        _run(program)
        return 0
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        from ezpz_nb.engine.integrations import spawning

        if spawning.is_port_conflict(error):
            print(f"ezpz-nb: {spawning.UNDER_LAUNCH}", file=sys.stderr)
            return 1
        trace = _without_own_frames(error.__traceback__)
        sys.last_type = type(error)
        sys.last_value = error.with_traceback(trace)
        sys.last_traceback = trace
        sys.excepthook(type(error), error, trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1


def _finalize_mpi(failed: bool, parent_socket: int) -> None:
    """Call MPI_Finalize, unless this rank failed or the launch is ending.

    In those cases MPI_Finalize would never return, and MPI_Abort would kill the peers before they clean up.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if hasattr(mpi, "_set_abort_status"):  # the public function cannot cancel an abort
        mpi._set_abort_status(0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Python handler cannot run during MPI_Finalize
    poller = select.poll()
    poller.register(parent_socket, select.POLLIN)
    launch_is_ending = bool(poller.poll(0))
    if not failed and not launch_is_ending:
        mpi.Finalize()


def main(program: list[str]) -> int:
    if PARENT_SOCKET_VARIABLE not in os.environ:  # there is no parent to report to
        return _run_for_exit_code(program)
    pid = os.getpid()
    parent_socket = int(os.environ.pop(PARENT_SOCKET_VARIABLE))
    os.set_inheritable(parent_socket, False)
    with contextlib.suppress(ImportError):
        import mpi4py

        mpi4py.rc.finalize = False

    def at_exit() -> None:
        if os.getpid() == pid:  # not in a process that the program forked
            _finalize_mpi(code != 0, parent_socket)

    code = 0
    atexit.register(at_exit)
    code = _run_for_exit_code(program)
    if code and os.getpid() == pid:
        with contextlib.suppress(OSError):
            os.write(parent_socket, bytes([code]))
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
