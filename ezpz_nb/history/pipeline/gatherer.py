"""Rank 0's side: hands the batches of all ranks to their runs, and tells of those runs."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.notices import warn
from ezpz_nb.history.pipeline.live_run import Run, RunOptions, SavedRun
from ezpz_nb.history.storage.run_curves import MAX_RUNS_SHOWN, make_snapshot
from ezpz_nb.history.worker import batch_interval
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.views.text import describe_flag, name_ranks_briefly, plain

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Batch
    from ezpz_nb.history.sinks.tracker import Tracker

FRAMEWORK_RUNS = ("lightning", "transformers")


class Gatherer:
    """The live runs. Thread-safe. A run stays while a History holds it, or it is among the latest."""

    def __init__(self, is_over: Callable[[str], bool] = lambda key: False) -> None:
        self._is_over = is_over  # late rows of such a run are written, but do not make it the latest
        self.lock = threading.RLock()
        self.changed = False
        self._published = -math.inf
        self._runs: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[str, Run] = OrderedDict()
        self._active: dict[str, Run] = {}  # those that got rows since `begin`
        self._held: dict[str, Run] = {}  # those with rows that could not be written, from any cell
        self._caught_up: deque[RunFile] = deque(maxlen=256)

    def begin(self, prefix: str) -> None:
        """Start a new dashboard, with the runs of this key prefix that faster ranks have begun already.

        Takes no lock: the cell must not wait for a slow disk.
        """
        self._active = {key: run for key, run in list(self._active.items()) if key.startswith(prefix)}
        self.changed, self._published = bool(self._active), -math.inf

    def open(self, key: str, name: str | None, world_size: int, options: RunOptions) -> Run:
        with self.lock:
            run = self._run(key, name, world_size)
            run.adopt(options)
            return run

    def resume(self, key: str, saved: SavedRun) -> Run:
        with self.lock:
            run = self._run(key, saved.name, saved.world_size)
            run.resume(saved)
            self._write(run)
            return run

    def take(self, batches: Sequence[Batch], world_size: int) -> None:
        with self.lock:
            touched = {}
            for batch in batches:
                run = touched[batch.run] = self._run(batch.run, batch.name, world_size)
                if batch.run not in self._active and not self._is_over(batch.run):
                    for curve in run.curves.values():
                        curve.clock.clear()  # the pause between cells is not part of the rate
                    self._active[batch.run] = run
                run.add(batch)
                self.changed = True
            for run in touched.values():
                self._write(run)
            active = self._active
            for key in list(active)[:-MAX_RUNS_SHOWN]:
                del active[key]

    def write_again(self) -> list[Run]:
        """Try once more to write the rows that a full disk has held back. Return the runs that still wait."""
        for run in list(self._held.values()):
            with self.lock:
                self._write(run)
        return list(self._held.values())

    def late_files(self) -> list[RunFile]:
        return [*self._caught_up, *(run.file() for run in list(self._held.values()))]

    def _write(self, run: Run) -> None:
        run.write()
        if run.unwritten:
            self._held[run.id] = run
        elif run.id in self._held:
            self._caught_up.append(run.file())
            del self._held[run.id]
            self.changed = True

    def active(self) -> list[Run]:
        """The last one is what `%ezpz_metrics` gives, so the user's own come after a framework's."""
        return sorted(self._active.values(), key=lambda run: run.name not in FRAMEWORK_RUNS)

    def attach(self, run: Run, tracker: Tracker) -> None:
        """Give `run` its sinks, and them the rows of ranks that got here first."""
        with self.lock:
            run.tracker = tracker
            for batch in run.early:
                tracker.add(batch.rank, batch.series)
            run.early.clear()

    def publish(self, send: Callable[[Any], None], at_most_every: float = 0.0) -> None:
        """Send a snapshot if there is news. Under the lock, so that an older one cannot overtake it."""
        if not self.lock.acquire(timeout=5):
            return
        try:
            if self.changed and time.monotonic() >= self._published + at_most_every:
                self.changed, self._published = False, time.monotonic()
                send(make_snapshot(self.active()))
        finally:
            self.lock.release()

    def warn_of_flags(self, wait: bool) -> None:
        """With `wait`, hold a flag back for a few batches: other ranks may bring its step, or an earlier."""
        with self.lock:
            for run in self.active():
                patience = 3 * batch_interval(run.world_size)
                for key, curve in run.curves.items():
                    if run.flagged.get(key) == math.inf or not (flag := curve.flag):
                        continue
                    seen = run.flagged.setdefault(key, time.monotonic())
                    if not wait or time.monotonic() > seen + patience:
                        run.flagged[key] = math.inf
                        behind = curve.ranks_before_flag()
                        doubt = (
                            f" That step has not come from {name_ranks_briefly(behind)}." if behind else ""
                        )
                        warn(f"{plain(key, 80)}: {describe_flag(flag)}.{doubt}")

    def _run(self, key: str, name: str | None, world_size: int) -> Run:
        run = self._runs.get(key) or Run(name, world_size, RunOptions())
        self._runs[key] = self._recent[key] = run
        self._recent.move_to_end(key)
        if len(self._recent) > 32:
            self._recent.popitem(last=False)
        return run
