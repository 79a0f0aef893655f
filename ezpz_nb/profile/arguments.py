"""A script's profiler flags."""

from __future__ import annotations

import argparse
import os
from typing import Any

from ezpz_nb.profile.context import DEFAULT_SCHEDULE, ProfilingContext, get_profiling_context
from ezpz_nb.protocol.errors import UsageError

_SCHEDULE_HELP = {
    "wait": "steps to skip at the start of each cycle",
    "warmup": "steps to trace and discard",
    "active": "steps to record",
    "repeat": "cycles; 0 goes on to the end",
}
# Each one's default and help.
_SWITCHES = {
    "rank_zero_only": (False, "profile rank 0 alone, which cannot name a slow rank"),
    "record_shapes": (True, "record the shapes of operators' inputs"),
    "with_stack": (False, "record Python's stack for each operator"),
    "with_flops": (True, "count FLOPs"),
    "with_modules": (False, "record the module of each TorchScript operator"),
    "acc_events": (False, "add up the operators of all cycles"),
    "profile_memory": (True, "record allocations"),
}


def add_profiling_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that `profiling_context_from_args` reads."""
    add = parser.add_argument_group("profiling").add_argument
    add(
        "--profile",
        "--pytorch-profiler",
        dest="pytorch_profiler",
        action="store_true",
        help="profile torch's operators",
    )
    add("--pyinstrument-profiler", action="store_true", help="profile Python's calls")
    for name, default in DEFAULT_SCHEDULE.items():
        add(
            f"--pytorch-profiler-{name}",
            type=int,
            default=default,
            metavar="N",
            help=f"{_SCHEDULE_HELP[name]} (default {default})",
        )
    for name, (default, text) in _SWITCHES.items():
        add(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, default=default, help=text)
    return parser


def profiling_context_from_args(
    args: object, outdir: str | os.PathLike[str] | None = None
) -> ProfilingContext:
    """The context that the flags ask for. With no profiler flag, it does nothing."""
    use_torch = getattr(args, "pytorch_profiler", False)
    use_pyinstrument = getattr(args, "pyinstrument_profiler", False)
    if use_torch and use_pyinstrument:
        raise UsageError("Each profiler would distort the other: pass --profile or --pyinstrument-profiler.")
    if not use_torch and not use_pyinstrument:
        return ProfilingContext()
    options: dict[str, Any] = {}
    for name, default in DEFAULT_SCHEDULE.items():
        options[name] = getattr(args, f"pytorch_profiler_{name}", default)
    for name, (default, _) in _SWITCHES.items():
        options[name] = getattr(args, name, default)
    return get_profiling_context("torch" if use_torch else "pyinstrument", outdir=outdir, **options)
