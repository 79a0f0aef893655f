"""The calls between an exported script's cells. Every rank makes each of them, and so does the kernel."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from ezpz_nb.engine.execution.workers import send_cell_code_to_workers
from ezpz_nb.exported import flags
from ezpz_nb.exported.commands import expand
from ezpz_nb.exported.kernel import CONNECTION_VARIABLE, Kernel
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import check_rank, parse_ranks

if TYPE_CHECKING:
    from ezpz_nb.exported.rank import Rank

# The flags of `%ezpz_cluster start` that `setup_torch` takes, with its names for them.
SETUP_ARGUMENTS = {
    "backend": "backend",
    "seed": "seed",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "cp": "context_parallel_size",
}

_process: Rank | Kernel | None = None
_has_kernel = False


def is_rank() -> bool:
    """Whether this process is a rank, and not the one that runs the kernel's cells."""
    return CONNECTION_VARIABLE not in os.environ and not isinstance(_process, Kernel)


def begin(world_size: int | None = None, kernel: bool = False) -> None:
    """Call this after `setup_torch`. `world_size` is the notebook's, and `kernel` whether it needs one."""
    global _process, _has_kernel
    script = sys._getframe(1)
    if script.f_globals is not vars(sys.modules["__main__"]):
        raise UsageError("An exported notebook cannot be imported: run it with `ezpz-nb launch` or torchrun.")
    _has_kernel = kernel
    os.environ.setdefault("MPLBACKEND", "Agg")  # or plt.show() would wait for a window to be closed
    if not is_rank():
        _process = Kernel()
    else:
        from ezpz_nb.exported.rank import Rank

        _process = Rank([script.f_code.co_filename, *flags.arguments] if kernel else None)
        if _process.number == 0 and world_size not in (None, _process.world_size):
            print(
                f"The notebook has {world_size} rank(s) and this run has {_process.world_size}, "
                "so the results may differ.",
                file=sys.stderr,
            )
        if _process.is_on_cluster:
            return
    send_cell_code_to_workers(lambda: _current().cell)


def _current() -> Rank | Kernel:
    global _process
    if _process is None:  # the script goes on from a snapshot, in a process that has not run its first lines
        from ezpz_nb.exported.rank import Rank

        _process = Rank(None)
    return _process


def _meet(needs_kernel: bool = False) -> Rank | Kernel:
    process = _current()
    if needs_kernel and not _has_kernel:
        raise UsageError(
            "This needs the process for the kernel's cells, which notebook.begin(kernel=True) starts. "
            "A snapshot does not hold it: to go on in another job, submit the notebook itself."
        )
    process.meet()
    return process


def on_ranks(ranks: str | None = None) -> bool:
    """Begin a cell for all ranks, or for some such as `0,2-3`. Return whether this process is to run it."""
    process = _meet()
    if isinstance(process, Kernel):
        process.have_ranks_run = True
        if ranks is not None:
            process.send(expand(ranks, _variables()))
        return False
    chosen: Any = range(process.world_size)
    if ranks is not None:
        text = process.from_kernel() if _has_kernel else expand(ranks, _variables())
        chosen = parse_ranks(text, process.world_size)
    process.begin_cell(chosen)
    return process.number in chosen


def begin_cell() -> None:
    """Wait until all ranks have ended the last cell. What is logged from here on is a new run."""
    on_ranks()


def in_kernel() -> bool:
    """Begin a cell for the notebook's kernel. Return whether this process is to run it."""
    return isinstance(_meet(needs_kernel=True), Kernel)


def start(**options: str) -> None:
    """Stands where `%ezpz_cluster start` did. `options` are its flags that name the kernel's variables."""
    process = _meet()
    if isinstance(process, Kernel):
        if late := process.changed_too_late():
            raise UsageError(
                f"The notebook sets {', '.join(late)} before it starts the ranks, and a script's ranks have "
                "started by then: give the same value in the shell, or to `ezpz-nb launch` with --env."
            )
        process.send({name: expand(text, _variables()) for name, text in options.items()})
        return
    if _has_kernel:
        options = process.from_kernel()
    else:
        options = {name: expand(text, _variables()) for name, text in options.items()}
    if options:
        from ezpz_nb.dist import setup_torch

        values: dict[str, Any] = {
            name: text if name == "backend" else int(text) for name, text in options.items()
        }
        setup_torch(**{SETUP_ARGUMENTS[name]: value for name, value in values.items()})


def push(*names: str) -> None:
    """`%ezpz_push`: copy variables from the kernel to every rank."""
    from ezpz_nb.exported import moving

    process = _meet(needs_kernel=True)
    if isinstance(process, Kernel):
        moving.push_from_kernel(process, _variables(), names)
    else:
        moving.push_to_rank(process, _variables(), names)


def pull(*names: str, rank: int = 0, all_ranks: bool = False, expression: str | None = None) -> None:
    """`%ezpz_pull`: copy variables, or the value of `expression`, from a rank into the kernel."""
    from ezpz_nb.exported import moving

    process = _meet(needs_kernel=True)
    if isinstance(process, Kernel):
        moving.pull_to_kernel(process, _variables(), names, as_lists=all_ranks)
    else:
        check_rank(rank, process.world_size)
        moving.pull_from_rank(process, _variables(), names, expression, None if all_ranks else rank)


def metrics(line: str = "") -> Any:
    """`%ezpz_metrics`, for a block under `in_kernel()`."""
    from ezpz_nb.notebook import metrics_magic
    from ezpz_nb.session.arguments import metrics_parser
    from ezpz_nb.session.metrics.dashboard import SeenRuns

    kernel = _current()
    if not isinstance(kernel, Kernel):
        raise UsageError("notebook.metrics() belongs in a block under notebook.in_kernel().")
    caller = sys._getframe(1)
    line = expand(line, {**caller.f_globals, **caller.f_locals})
    options = metrics_parser().read(line)
    names_a_run = options.run or options.runs or options.list
    if kernel.have_ranks_run and not kernel.runs and not names_a_run:  # it would take an earlier script's run
        raise UsageError("This script has logged nothing yet: call ezpz.log(loss=...) in its training loop.")
    seen = SeenRuns()
    for run in kernel.runs:
        seen.files.pop(run["id"], None)  # so that a run which has gone on moves to the end
        seen.files[run["id"]] = run
    return metrics_magic.serve(seen, line)


def finish() -> None:
    """Wait until every rank and the kernel have ended their last cell."""
    process = _meet()
    if not isinstance(process, Kernel):
        process.is_finished = True
        if process.kernel:
            process.kernel.wait()


def _variables() -> dict[str, Any]:
    return vars(sys.modules["__main__"])
