"""Records torch's operators on the steps that a schedule chooses."""

from __future__ import annotations

import contextlib
import gzip
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

from ezpz_nb import dist
from ezpz_nb.compat import gloo_threads
from ezpz_nb.compat import profiler as private
from ezpz_nb.profile.operators import top_operators
from ezpz_nb.profile.torch_recorder import make_report
from ezpz_nb.profile.traces import free_path, noting_failure
from ezpz_nb.protocol.profile import Operator, Report

_SUMMED = ("calls", "self_seconds", "total_seconds", "device_seconds", "memory_bytes", "flops")


class ScheduledRecorder:
    """Each cycle writes torch's own trace. The report is the last cycle's.

    With `accumulate`, its `ops` are the sums over all cycles.
    """

    def __init__(self, outdir: Path, schedule: dict[str, int], accumulate: bool, **options: Any) -> None:
        from torch import profiler

        self._outdir = outdir
        self._accumulate = accumulate
        self._report: Report | None = None
        self._cleanup = contextlib.ExitStack()
        activities = {profiler.ProfilerActivity.CPU}
        if device_activity := getattr(profiler.ProfilerActivity, dist.get_torch_device_type().upper(), None):
            activities.add(device_activity)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that warmup=0 skews the results
            self._profiler = profiler.profile(
                activities=activities,
                schedule=profiler.schedule(**schedule),
                on_trace_ready=self._end_cycle,
                **options,
            )

    def start(self) -> None:
        warnings.filterwarnings("ignore", message=".*Profiler clears events at the end of each cycle")
        self._cleanup.enter_context(private.quiet_torch())
        self._cleanup.enter_context(self._profiler)
        self._cleanup.callback(gloo_threads.wait_for_workers)

    def step(self) -> None:
        if self._profiler.current_action.name == "RECORD_AND_SAVE":  # this step ends a cycle
            gloo_threads.wait_for_workers()
        self._profiler.step()

    def stop(self, failed: bool = False) -> None:
        self._cleanup.close()

    def report(self) -> Report | None:
        return self._report

    def _end_cycle(self, profiler: Any) -> None:
        events = private.read_events(private.results_of(profiler))
        steps = [event for event in events if event.name.startswith("ProfilerStep#")]
        if self._report is not None and all(event in steps for event in events):
            return  # the loop ended just as this cycle began
        start, seconds = _time_span(steps or events)
        report = make_report(events, start, seconds, seconds)
        if self._report is not None:
            report["traces"] = self._report["traces"]
            if self._accumulate:
                report["ops"] = _add_operators(self._report["ops"], report["ops"])
        with noting_failure(report, self._outdir):
            path = free_path(self._outdir, f"rank{report['rank']}-step{profiler.step_num}", ".trace.json.gz")
            uncompressed = path.with_suffix("")
            profiler.export_chrome_trace(str(uncompressed))
            with open(uncompressed, "rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            uncompressed.unlink()
            report["traces"].append(str(path))
        self._report = report


def _time_span(events: list[private.ProfilerEvent]) -> tuple[float, float]:
    """The Unix time at which the events begin, and the seconds until the last one ends."""
    if not events:
        return time.time(), 0.0
    start = min(event.start for event in events) / 1e6
    end = max(event.start + event.length for event in events) / 1e6
    return start, end - start


def _add_operators(earlier: list[Operator], latest: list[Operator]) -> list[Operator]:
    table: dict[str, Any] = {op["name"]: op for op in earlier}
    for op in latest:
        total: dict[str, Any] = dict(op)
        if before := table.get(op["name"]):
            for field in _SUMMED:
                total[field] += before[field]
        table[op["name"]] = total
    return top_operators(table.values())
