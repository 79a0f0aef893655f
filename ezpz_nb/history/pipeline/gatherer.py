"""Rank 0's side: hands the batches of all ranks to their runs, and sends those runs to the dashboard."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.notices import warn
from ezpz_nb.history.pipeline.live_run import LiveRun, RunOptions, SavedRun
from ezpz_nb.history.storage.repeats import Repeated
from ezpz_nb.history.storage.run_curves import MAX_RUNS_SHOWN, make_dashboard_data
from ezpz_nb.history.storage.timeline import VALUE
from ezpz_nb.history.worker import batch_interval
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.views.text import describe_flag, name_ranks_briefly, plain

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Batch
    from ezpz_nb.history.sinks.tracker import Tracker

AUTOMATIC_RUN = "autolog"
AUTOMATIC_SITE = "automatic"  # in that run's key, which a user's run of the same name does not have
# With this metric, a rank says that the cell logs for itself. Its value is the automatic run's length.
REPLACED = "replaced"
_MOST_STEPS_DELETED = 100  # a longer automatic run keeps its file when it is replaced
_UNASKED_RUNS = (AUTOMATIC_RUN, "lightning", "transformers")
_RECENT_RUNS = 32


class Gatherer:
    """The live runs. Thread-safe. A run stays in memory while a History refers to it or it is recent."""

    def __init__(self, is_over: Callable[[str], bool] = lambda key: False) -> None:
        """Late rows of a run whose key `is_over` accepts are written, but do not bring it on a dashboard."""
        self._is_over = is_over
        self.lock = threading.RLock()
        self.changed = False  # since the dashboard's data was last published
        self._published_at = -math.inf
        self._runs: weakref.WeakValueDictionary[str, LiveRun] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[str, LiveRun] = OrderedDict()
        self._active: dict[str, LiveRun] = {}  # the runs that got rows since `begin`
        self._unwritten: dict[str, LiveRun] = {}  # the runs, of any cell, with rows that could not be written
        self._caught_up: deque[RunFile] = deque(maxlen=256)  # files whose delayed rows have been written
        self._replaced: set[str] = set()  # the key prefixes of the cells whose automatic run has ended

    def begin(self, prefix: str) -> None:
        """Start a new dashboard, with the runs of this key prefix that faster ranks have begun already.

        Takes no lock: the cell must not wait for a slow disk.
        """
        self._active = {key: run for key, run in list(self._active.items()) if key.startswith(prefix)}
        self.changed = bool(self._active)
        self._published_at = -math.inf

    def open(self, key: str, name: str | None, world_size: int, options: RunOptions) -> LiveRun:
        with self.lock:
            run = self._run(key, name, world_size)
            run.adopt(options)
            return run

    def resume(self, key: str, saved: SavedRun) -> LiveRun:
        with self.lock:
            run = self._run(key, saved.name, saved.world_size)
            run.resume(saved)
            self._write(run)
            return run

    def remove_rows(self, key: str, by_rank: Mapping[int, Repeated]) -> None:
        with self.lock:
            if run := self._runs.get(key):
                run.remove_rows(by_rank)

    def take(self, batches: Sequence[Batch], world_size: int) -> None:
        with self.lock:
            touched = {}
            for batch in batches:
                if self._is_replaced(batch):
                    continue
                run = self._run(batch.run, batch.name, world_size)
                touched[batch.run] = run
                if batch.run not in self._active and not self._is_over(batch.run):
                    for curve in run.curves.values():
                        curve.recent_progress.clear()  # the pause between cells is not part of the rate
                    self._active[batch.run] = run
                run.add(batch)
                self.changed = True
            for run in touched.values():
                self._write(run)
            active = self._active  # `begin` may replace it meanwhile
            for key in list(active)[:-MAX_RUNS_SHOWN]:
                del active[key]

    def _is_replaced(self, batch: Batch) -> bool:
        prefix, _, site = batch.run.partition(":")
        if not site.startswith(f"{AUTOMATIC_SITE}:"):
            return False
        if REPLACED in batch.series and prefix not in self._replaced:
            self._replaced.add(prefix)
            run = self._runs.get(batch.run)
            self.changed |= self._active.pop(batch.run, None) is not None
            if run is not None and batch.series[REPLACED][VALUE, 0] <= _MOST_STEPS_DELETED:
                run.delete()
        return prefix in self._replaced

    def write_again(self) -> list[LiveRun]:
        """Try once more to write the rows that a full disk has held back. Return the runs that still wait."""
        for run in list(self._unwritten.values()):
            with self.lock:
                self._write(run)
        return list(self._unwritten.values())

    def late_files(self) -> list[RunFile]:
        """The files that a full disk has delayed, whether or not they are complete by now."""
        still_waiting = [run.file() for run in list(self._unwritten.values())]
        return [*self._caught_up, *still_waiting]

    def _write(self, run: LiveRun) -> None:
        run.write()
        if run.unwritten:
            self._unwritten[run.id] = run
        elif run.id in self._unwritten:
            self._caught_up.append(run.file())
            del self._unwritten[run.id]
            self.changed = True

    def active(self) -> list[LiveRun]:
        """The user's runs come last, because `%ezpz_metrics` gives the last one."""
        order = {name: index for index, name in enumerate(_UNASKED_RUNS)}
        return sorted(self._active.values(), key=lambda run: order.get(run.name or "", len(order)))

    def attach(self, run: LiveRun, tracker: Tracker) -> None:
        """Give `run` its sinks, and send them the batches that other ranks posted before they were open."""
        with self.lock:
            run.tracker = tracker
            for batch in run.early_batches:
                tracker.add(batch.rank, batch.series)
            run.early_batches.clear()

    def publish(self, send: Callable[[Any], None], at_most_every: float = 0.0) -> None:
        """Send the dashboard's data if it has changed. The lock stops older data from arriving last."""
        if not self.lock.acquire(timeout=5):
            return
        try:
            if self.changed and time.monotonic() >= self._published_at + at_most_every:
                self.changed = False
                self._published_at = time.monotonic()
                send(make_dashboard_data(self.active()))
        finally:
            self.lock.release()

    def warn_of_flags(self, wait: bool) -> None:
        """Warn once of each metric that has been NaN or infinite.

        With `wait`, the warning waits for a few batches, in which other ranks may report the same step or
        an earlier one.
        """
        with self.lock:
            for run in self.active():
                delay = 3 * batch_interval(run.world_size)
                for key, curve in run.curves.items():
                    if key in run.warned_of:
                        continue
                    flag = curve.flag
                    if flag is None:
                        continue
                    first_seen = run.flag_seen_at.setdefault(key, time.monotonic())
                    if wait and time.monotonic() <= first_seen + delay:
                        continue
                    run.warned_of.add(key)
                    message = f"{plain(key, 80)}: {describe_flag(flag)}."
                    if behind := curve.ranks_before_flag():
                        message += f" That step has not come from {name_ranks_briefly(behind)}."
                    warn(message)

    def _run(self, key: str, name: str | None, world_size: int) -> LiveRun:
        run = self._runs.get(key) or LiveRun(name, world_size, RunOptions())
        self._runs[key] = self._recent[key] = run
        self._recent.move_to_end(key)
        if len(self._recent) > _RECENT_RUNS:
            self._recent.popitem(last=False)
        return run
