"""`get_profiling_context`: the profiles of `%%distributed --profile`, for scripts."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb import dist
from ezpz_nb.dist.logs import notice
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.shell import current_shell

if TYPE_CHECKING:
    from ezpz_nb.profile.result import Profile
    from ezpz_nb.protocol.profile import Report

_KINDS = {"torch": "torch", "pytorch": "torch", "pyinstrument": "python", "python": "python"}
DEFAULT_SCHEDULE = {"wait": 1, "warmup": 2, "active": 3, "repeat": 1}


def get_profiling_context(
    profiler_type: str = "torch",
    rank_zero_only: bool = True,
    wait: int | None = None,
    warmup: int | None = None,
    active: int | None = None,
    repeat: int | None = None,
    record_shapes: bool = True,
    with_stack: bool = False,
    with_flops: bool = True,
    with_modules: bool = False,
    acc_events: bool = False,
    profile_memory: bool = True,
    outdir: str | os.PathLike[str] | None = None,
) -> ProfilingContext:
    """Profile a block, print the summary on rank 0, and write traces to `outdir`.

    With any of `wait`, `warmup`, `active` and `repeat`, torch's profiler follows that schedule, and the
    loop must call `step()`. Otherwise the block is recorded from its start. With
    `rank_zero_only=False` every rank is profiled, and the summary names the slowest.
    """
    kind = _KINDS.get(str(profiler_type).lower())
    if kind is None:
        raise UsageError(f'Unknown profiler_type {profiler_type!r}: choose "torch" or "pyinstrument".')
    given = {"wait": wait, "warmup": warmup, "active": active, "repeat": repeat}
    for name, value in given.items():
        least = 1 if name == "active" else 0
        if value is not None and (not isinstance(value, int) or value < least):
            raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if rank_zero_only and dist.get_rank() != 0:
        return ProfilingContext()
    default_folder = Path("outputs", "profiles", time.strftime("%Y%m%d-%H%M%S"))
    folder = Path(outdir).expanduser() if outdir else default_folder
    options = {
        "record_shapes": record_shapes,
        "with_flops": with_flops,
        "profile_memory": profile_memory,
        "with_stack": with_stack,
        "with_modules": with_modules,
    }
    chosen = {name: value for name, value in given.items() if value is not None}
    recorder: Any
    if kind == "python":
        from ezpz_nb.profile.python_recorder import PythonRecorder

        recorder = PythonRecorder(folder)
    elif chosen:
        from ezpz_nb.profile.scheduled_recorder import ScheduledRecorder

        schedule = {**DEFAULT_SCHEDULE, **chosen}
        recorder = ScheduledRecorder(folder, schedule, acc_events, **options)
    else:
        from ezpz_nb.profile.torch_recorder import TorchRecorder

        recorder = TorchRecorder(folder, **options)
    return ProfilingContext(recorder, all_ranks=not rank_zero_only)


class ProfilingContext:
    """Without a recorder it does nothing. After the block, `profile` holds the result."""

    def __init__(self, recorder: Any = None, all_ranks: bool = False) -> None:
        self.profile: Profile | None = None
        self._recorder = recorder
        self._all_ranks = all_ranks
        self._used = False

    def __enter__(self) -> ProfilingContext:
        if self._recorder is not None:
            if self._used:
                raise UsageError("A profiling context serves one block: call get_profiling_context again.")
            self._used = True
            self._recorder.start()
        return self

    def step(self) -> None:
        """Mark the end of a training step, which moves the schedule on."""
        if hasattr(self._recorder, "step"):
            self._recorder.step()

    def __exit__(self, kind: object, *_: object) -> None:
        if self._recorder is None:
            return
        failed = kind is not None
        self._recorder.stop(failed=failed)  # first, so that the imports below are not in the profile
        from ezpz_nb.profile.exchange import gather
        from ezpz_nb.profile.result import Profile

        own = self._recorder.report()
        given = {dist.get_rank(): own}
        if self._all_ranks:
            given = gather(own, timeout=2 if failed else 60)
        reports = {rank: report for rank, report in given.items() if report is not None}
        if not reports:
            if dist.get_rank() == 0:
                notice("Nothing was profiled: the schedule's active steps never came. Call step() each step.")
            return
        self.profile = Profile(reports)
        if dist.get_rank() == 0 or failed:
            _present(self.profile, reports)


def _present(profile: Profile, reports: dict[int, Report]) -> None:
    """Show the summary, and save it beside the first trace."""
    from ezpz_nb.views.profiles import operators_as_text
    from ezpz_nb.views.terminal import show
    from ezpz_nb.views.text import join_nonempty

    if current_shell() is None:
        show(repr(profile))
    else:
        sys.modules["IPython"].display.display(profile)
    if not profile.trace_paths:
        return
    sections = [repr(profile)]
    if len(reports) > 1:  # the result is gone when the script ends, so save what `for_rank` would show
        sections += [operators_as_text(reports[rank]) for rank in sorted(reports)]
    trace = profile.trace_paths[0]
    path = trace.with_name(trace.name.replace(".trace.json.gz", ".txt"))
    with contextlib.suppress(OSError):  # the report has already said so, if the folder cannot be written
        path.write_text(join_nonempty("\n\n", sections) + "\n", encoding="utf-8")
