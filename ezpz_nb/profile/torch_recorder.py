"""Records torch's operators over a block of any length, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ezpz_nb import dist
from ezpz_nb.compat import profiler as private
from ezpz_nb.dist.devices import uses_accelerator
from ezpz_nb.dist.options import whole_number
from ezpz_nb.profile import operators
from ezpz_nb.profile.traces import noting_failure, write_trace
from ezpz_nb.protocol.profile import NO_KERNELS, Report

BUDGET_VARIABLE = "EZPZ_NB_PROFILE_EVENTS"
_DEFAULT_BUDGET = 40_000  # torch needs about 9 kB an event when it stops
_SIGNAL = signal.SIGURG  # ignored by default, so a late one is harmless


def make_report(events: list[private.ProfilerEvent], start: float, recorded: float, seconds: float) -> Report:
    compute, collectives = operators.timeline(events, start, recorded)
    lacks_kernels = uses_accelerator() and not any(event.on_device for event in events)
    return Report(
        kind="torch",
        rank=dist.get_rank(),
        start=start,
        recorded=recorded,
        seconds=seconds,
        compute=compute,
        collectives=collectives,
        backward=0.0,
        synced=False,
        ops=operators.summarize(events),
        work=operators.work(events),
        tree="",
        traces=[],
        notes=[NO_KERNELS] if lacks_kernels else [],
    )


class TorchRecorder:
    """Records until the block ends or the budget of events is used up.

    A thread watches the count of events. torch's profiler can be stopped only on the thread that started
    it, so the watcher sends that thread a signal.

    An operator that outlives one recording would write into the next, so the profiler is never started
    again. For the same reason a first signal only pauses it, and a second stops it once the collectives
    under way have had time to end.
    """

    def __init__(self, outdir: Path, **options: bool) -> None:
        self._outdir = outdir
        self._options = {"with_flops": True, "profile_memory": True, **options}
        self._budget = whole_number(os.environ.get(BUDGET_VARIABLE) or _DEFAULT_BUDGET, BUDGET_VARIABLE)
        self._cleanup = contextlib.ExitStack()
        self._events: list[private.ProfilerEvent] = []
        self._running = False
        self._paused_at = 0.0

    def start(self) -> None:
        device_type = dist.get_torch_device_type()
        count = private.count_events()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(private.quiet_torch())
            private.start_recording(device_type, **self._options)
            cleanup.callback(self._end_recording)
            self._running = True
            self._started = time.time()
            if threading.current_thread() is threading.main_thread():
                previous_handler = signal.signal(_SIGNAL, self._on_signal)
                cleanup.callback(signal.signal, _SIGNAL, previous_handler or signal.SIG_DFL)
                arguments = (count, threading.get_ident())
                threading.Thread(target=self._watch, args=arguments, name="ezpz-profile", daemon=True).start()
            self._cleanup = cleanup.pop_all()

    def stop(self, failed: bool = False) -> None:
        with self._cleanup:
            if not failed:  # after a failure the device may never finish
                dist.synchronize()
            self._stopped = time.time()

    def report(self) -> Report:
        recorded = (self._paused_at or self._stopped) - self._started
        events = [event for event in self._events if event.start <= (self._started + recorded) * 1e6]
        report = make_report(events, self._started, recorded, self._stopped - self._started)
        if self._paused_at:
            report["notes"].append(
                f"To bound memory, recording stopped after about {self._budget:,} events. "
                f"{BUDGET_VARIABLE} changes that."
            )
        with noting_failure(report, self._outdir):
            report["traces"].append(str(write_trace(self._outdir, report["rank"], events)))
        return report

    def _watch(self, count: Callable[[], int], thread: int) -> None:
        while self._running:
            if self._paused_at:
                # Allocations are still recorded during the pause, so it is short if events came quickly.
                pause = min(1.0, (self._paused_at - self._started) / 4)
                due = time.time() > self._paused_at + pause
            else:
                due = count() > self._budget
            if due:
                signal.pthread_kill(thread, _SIGNAL)
            time.sleep(0.01)

    def _on_signal(self, *_: object) -> None:
        if not self._running or private.in_backward():
            return
        if self._paused_at:
            self._end_recording()
        else:
            private.set_recording(False)
            self._paused_at = time.time()

    def _end_recording(self) -> None:
        if self._running:
            self._running = False
            try:
                self._events = private.read_events(private.stop_recording())
            finally:
                private.set_recording(True)
            private.release_memory()
