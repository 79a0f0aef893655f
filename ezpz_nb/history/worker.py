"""A background thread that the training thread can use while KeyboardInterrupt may strike.

Event, Condition and Queue are written in Python, and an interrupt inside them can leave their lock
held for good. SimpleQueue and Lock cannot be interrupted half way.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from ezpz_nb.history.notices import warn_once


def batch_interval(world_size: int) -> float:
    """Seconds between a rank's batches. It grows with the world, to hold rank 0's load down."""
    return min(max(0.5, world_size / 256), 4.0)


class Worker:
    """Runs `routine` after each `wake` and `call`, and again after the seconds that it returns, if any."""

    def __init__(self, name: str, routine: Callable[[], float | None]) -> None:
        self._routine = routine
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if self._jobs.empty():
            self._jobs.put(None)

    def call(self, job: Callable[[], object], timeout: float) -> bool:
        """Run `job` on the thread. Returns whether it ended in time."""
        done = threading.Lock()
        done.acquire()

        def run() -> None:
            try:
                job()
            finally:
                done.release()

        self._jobs.put(run)
        return self._thread.is_alive() and done.acquire(timeout=max(timeout, 0))

    def stop(self, timeout: float) -> None:
        """End the thread. A thread that returns from torch while Python shuts down aborts the process."""
        self._stopping = True
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _serve(self) -> None:
        pause = None
        while True:
            try:
                job = self._jobs.get(timeout=pause)
            except queue.Empty:
                job = None
            if self._stopping:
                return
            try:
                if job is not None:
                    job()
                    job = None  # so that the waiting thread holds no reference to what the job used
                pause = self._routine()
            except Exception as error:
                pause = 1
                warn_once(f"Metrics may be missing: {type(error).__name__}: {error}", (self, type(error)))
