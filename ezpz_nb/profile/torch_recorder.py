"""Records torch's operators over a block of any length, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from ezpz_nb import dist
from ezpz_nb.dist.options import positive_number
from ezpz_nb.profile import operators, private
from ezpz_nb.profile.traces import write_trace
from ezpz_nb.protocol.profile import Report

BUDGET_VARIABLE = "EZPZ_NB_PROFILE_SECONDS"
_DEFAULT_BUDGET = 2.0  # seconds of the thread's processor time, which bounds the number of events
_SIGNAL = signal.SIGURG  # ignored by default, so a late one is harmless


def make_report(events: list[private.Event], start: float, recorded: float, seconds: float) -> Report:
    compute, collectives = operators.timeline(events, start, recorded)
    return Report(
        kind="torch",
        rank=dist.get_rank(),
        start=start,
        recorded=recorded,
        seconds=seconds,
        compute=compute,
        collectives=collectives,
        ops=operators.fold(events),
        tree="",
        traces=[],
        notes=[],
    )


class TorchRecorder:
    """The profiler can be stopped only on the thread that started it, so a signal takes us there.

    It is never started again: an operator that outlives one recording would write into the next.
    For the same reason it is paused first, and stopped when the collectives under way have had time to end.
    """

    def __init__(self, outdir: Path, **options: bool) -> None:
        self._outdir = outdir
        self._options = {"with_flops": True, "profile_memory": True, **options}
        self._budget = positive_number(os.environ.get(BUDGET_VARIABLE) or _DEFAULT_BUDGET, BUDGET_VARIABLE)
        self._cleanup = contextlib.ExitStack()
        self._timer: threading.Timer | None = None
        self._results: Any = None
        self._running = False
        self._paused_at = 0.0

    def start(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(private.quiet_torch())
            private.start_recording(dist.get_torch_device_type(), **self._options)
            cleanup.callback(self._end_recording)
            self._running, self._started, self._cpu_at_start = True, time.time(), time.thread_time()
            if threading.current_thread() is threading.main_thread():
                cleanup.callback(
                    signal.signal, _SIGNAL, signal.signal(_SIGNAL, self._check) or signal.SIG_DFL
                )
                self._check_in(self._budget)
            self._cleanup = cleanup.pop_all()

    def stop(self, failed: bool = False) -> None:
        if not failed:  # after a failure the device may never finish
            dist.synchronize()
        self._stopped = time.time()
        self._cleanup.close()

    def report(self) -> Report:
        events, self._results = private.read_events(self._results), None
        recorded = (self._paused_at or self._stopped) - self._started
        events = [event for event in events if event.start <= (self._started + recorded) * 1e6]
        report = make_report(events, self._started, recorded, self._stopped - self._started)
        if self._paused_at:
            report["notes"].append(
                f"To bound memory, recording stopped after {self._budget:g} s of processor time. "
                f"{BUDGET_VARIABLE} changes that."
            )
        try:
            report["traces"].append(str(write_trace(self._outdir, report["rank"], events)))
        except OSError as error:
            report["notes"].append(f"Cannot write a trace to {self._outdir}: {error.strerror}.")
        return report

    def _check_in(self, seconds: float) -> None:
        self._timer = threading.Timer(
            max(seconds, 0.02), signal.pthread_kill, (threading.get_ident(), _SIGNAL)
        )
        self._timer.daemon = True
        self._timer.start()

    def _check(self, *_: object) -> None:
        if not self._running:
            return
        left = self._budget - (time.thread_time() - self._cpu_at_start)
        if private.in_backward():
            self._check_in(0)
        elif self._paused_at:
            self._end_recording()
        elif left > 0:
            self._check_in(left)
        else:
            private.set_recording(False)
            self._paused_at = time.time()
            self._check_in(0.5)

    def _end_recording(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._running:
            self._running = False
            try:
                self._results = private.stop_recording()
            finally:
                private.set_recording(True)
