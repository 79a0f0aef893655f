"""Tells whether gloo's threads are at work. It takes Linux, and a torch that gives those threads names."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

_WORKER = "pt_gloo_runloop"
_NAMES = {"gloo_tcp_loop", _WORKER}
_WAIT_SECONDS = 1.0


def _threads() -> list[tuple[str, bool]]:
    """Return the name of each of gloo's threads, and whether it sleeps."""
    found = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            line = (task / "stat").read_text(errors="replace")  # ID (NAME) STATE ...
            name, _, fields = line.partition("(")[2].rpartition(") ")
            if name in _NAMES:
                found.append((name, fields.startswith("S")))
    return found


def all_sleep() -> bool:
    """Return False also where that cannot be told."""
    return set(_threads()) == {(name, True) for name in _NAMES}


def wait_for_workers() -> None:
    """Call this before a profiler stops, and before Python exits.

    A worker wakes whoever waits for its collective, and only then writes the collective's end time into the
    profiler's memory. If the profiler has stopped in between, that memory has been freed. And a worker
    that asks for the GIL while Python shuts down aborts the process.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    time.sleep(0.001)  # a worker may be asleep only because it needs the GIL
    while (_WORKER, False) in _threads() and time.monotonic() < deadline:
        time.sleep(0.001)
