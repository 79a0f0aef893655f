"""Feeds a run's sinks from a thread of their own, with the ranks combined step by step."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history import sinks
from ezpz_nb.history.notices import describe_failed_start, explain, warn, warn_once
from ezpz_nb.history.sinks import mlflow_sink, wandb_setup
from ezpz_nb.history.worker import Worker, batch_interval
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

    # Either a row from `Tracker.log`, or a rank with its `Batch.series`.
    _Item = dict[str, Any] | tuple[int, Mapping[str, np.ndarray]]

_BACKLOG_LIMIT = 1_000_000  # values
_BACKEND_NAMES = ("wandb", "tensorboard", "mlflow", "none", "")
_worker: Worker | None = None  # one thread serves all trackers, and starts with the first sink
# These dicts are ordered sets.
_busy: dict[Tracker, None] = {}  # the trackers with rows still to send
_unfinished: dict[Tracker, None] = {}  # the trackers with a sink that has to be closed at exit


def choose_sinks(backends: Any, project: str | None) -> list[Any]:
    """Check `backends`, on every rank. Returns the names of built-in sinks, and the user's own sinks."""
    if backends is None:
        backends = []
        if project or wandb_setup.active_run() is not None:
            backends.append("wandb")
        if mlflow_sink.active_run(only_ours=True):
            backends.append("mlflow")
    elif isinstance(backends, str):
        backends = backends.split(",")
    elif not isinstance(backends, (list, tuple, set)):
        backends = [backends]
    chosen = [item.strip().lower() if isinstance(item, str) else item for item in backends]
    for item in chosen:
        is_sink = callable(getattr(item, "log", None)) and callable(getattr(item, "finish", None))
        if not is_sink and item not in _BACKEND_NAMES:
            raise UsageError(
                f'Unknown backend {item!r}: choose "wandb", "tensorboard", "mlflow" or "none", '
                "or pass an object with log(row, step) and finish()."
            )
    if "wandb" in chosen and wandb_setup.is_disabled():
        chosen = [item for item in chosen if item != "wandb"]
    return chosen


def open_sinks(
    chosen: list[Any],
    project: str | None,
    config: Any,
    name: str | None,
    outdir: Path | None,
    run_file: Callable[[], Path],
) -> list[Any]:
    """Open what `choose_sinks` gave, on rank 0. `run_file` returns the run's file, and may create it."""
    opened = [item for item in chosen if not isinstance(item, str)]

    def try_to_open(label: str, make: Callable[[], Any]) -> None:
        try:
            opened.append(make())
        except Exception as error:
            warn_once(describe_failed_start(label, error))

    if "wandb" in chosen:
        try_to_open("W&B", lambda: sinks.WandbSink(project, config, name, outdir=outdir))
    if "tensorboard" in chosen:
        try_to_open("TensorBoard", lambda: sinks.TensorBoardSink(_tensorboard_folder(run_file())))
    if "mlflow" in chosen:
        try_to_open("MLflow", lambda: sinks.MlflowSink(project, config, name, outdir))
    return opened


def _tensorboard_folder(run_file: Path) -> Path:
    if root := os.environ.get("TENSORBOARD_DIR"):
        return Path(root, run_file.parent.name)
    return run_file.parent / "tensorboard"


def _sink_thread() -> Worker:
    global _worker
    if _worker is None:
        _worker = Worker("ezpz-metrics-sinks", _routine)
    return _worker


def _must_be_closed(sink: Any) -> bool:
    """A W&B or MLflow run that the user opened is left for the user to close."""
    if isinstance(sink, (sinks.WandbSink, sinks.MlflowSink)):
        return sink.owned
    return True


def combine(by_key: Mapping[str, Mapping[int, float]], with_spread: bool) -> dict[str, float]:
    """One step's row: the lowest rank's value of each metric, and its statistics over the ranks."""
    row = {}
    for key, by_rank in by_key.items():
        row[key] = by_rank[min(by_rank)]
        if with_spread:
            values = list(by_rank.values())
            mean = sum(values) / len(values)
            deviation = math.sqrt(sum((value - mean) * (value - mean) for value in values) / len(values))
            has_nan = any(map(math.isnan, values))
            low = math.nan if has_nan else min(values)
            high = math.nan if has_nan else max(values)
            for statistic, value in (("mean", mean), ("std", deviation), ("min", low), ("max", high)):
                row.setdefault(f"{key}/{statistic}", value)
    return row


class Tracker:
    """`history.tracker`. Without sinks, and on ranks other than 0, it does nothing."""

    def __init__(self, opened: list[Any], world_size: int) -> None:
        self._world_size = world_size
        self._inbox: deque[_Item] = deque()
        # Counts of values. Their difference is the backlog, and each is changed on one side of the inbox.
        self._added = 0
        self._taken = 0
        # Steps that wait for other ranks. By (x, step): when the first value came, and the values so far
        # by metric and rank.
        self._open: dict[tuple[float, float], tuple[float, dict[str, dict[int, float]]]] = {}
        self.sinks: list[Any] = []
        self.use(opened)

    def use(self, opened: list[Any]) -> None:
        if opened:
            _sink_thread()
            if any(map(_must_be_closed, opened)):
                _unfinished[self] = None
        self.sinks = sinks.prefer_open(opened, self.sinks)

    def log(self, row: Mapping[str, Any]) -> None:
        """Send anything that the sinks accept, such as an image or text, to them alone."""
        self._put(dict(row), len(row))

    def watch(self, model: Any, **options: Any) -> None:
        """Have the sinks that can, such as W&B, record the model's gradients or weights."""
        if self.sinks and not any(hasattr(sink, "watch") for sink in self.sinks):
            warn_once("None of this run's sinks can watch a model. A newly opened W&B sink can.")

        def watch_if_able(sink: Any) -> None:
            if hasattr(sink, "watch"):
                sink.watch(model, **options)

        self._tell_sinks(watch_if_able)

    def add(self, rank: int, by_key: Mapping[str, np.ndarray]) -> None:
        self._put((rank, by_key), sum(series.shape[1] for series in by_key.values()))

    def flush(self, timeout: float = 60) -> None:
        """Send the steps that are still held back for a slower rank."""
        if self.sinks:
            _sink_thread().call(lambda: self._send(everything=True), timeout)

    def finish(self, timeout: float = 120) -> None:
        """Flush and close the sinks."""
        if self.sinks and not _sink_thread().call(self._finish, timeout):
            warn(f"A metrics sink had not finished after {timeout:g} s. The run's own file is complete.")
        _unfinished.pop(self, None)

    def _put(self, item: _Item, size: int) -> None:
        if not self.sinks:
            return
        if self._added - self._taken > _BACKLOG_LIMIT:
            warn_once("A metrics sink is too slow, and will miss steps. The run's own file has them all.")
            return
        self._added += size
        self._inbox.append(item)
        _busy[self] = None
        _sink_thread().wake()

    def _send(self, everything: bool = False) -> None:
        """Send each step that all ranks have logged, or that has waited too long for them, in order."""
        now = time.monotonic()
        for _ in range(len(self._inbox)):
            item = self._inbox.popleft()
            if isinstance(item, dict):
                self._taken += len(item)
                self._log(item, None)
            else:
                rank, series_by_key = item
                self._add_to_open_steps(rank, series_by_key, now)
        longest_wait = 4 + 2 * batch_interval(self._world_size)
        for x, step in sorted(self._open):
            since, by_key = self._open[x, step]
            counts = [len(by_rank) for by_rank in by_key.values()]
            is_complete = min(counts) >= self._world_size
            is_overdue = now - since >= longest_wait
            if not (everything or is_complete or is_overdue):
                break
            del self._open[x, step]
            self._taken += sum(counts)
            self._log(combine(by_key, with_spread=self._world_size > 1), int(step))

    def _add_to_open_steps(self, rank: int, series_by_key: Mapping[str, np.ndarray], now: float) -> None:
        for key, series in series_by_key.items():
            for x, step, value in series[:3].T.tolist():
                _, by_key = self._open.setdefault((x, step), (now, {}))
                by_rank = by_key.setdefault(key, {})
                if rank in by_rank:  # logged twice at one step: the later value replaces the earlier
                    self._taken += 1
                by_rank[rank] = value

    def _log(self, row: dict[str, Any], step: int | None) -> None:
        self._tell_sinks(lambda sink: sink.log(dict(row), step))

    def _finish(self) -> None:
        self._send(everything=True)
        self._tell_sinks(lambda sink: sink.finish())
        self.sinks = []

    def _tell_sinks(self, action: Callable[[Any], None]) -> None:
        for sink in self.sinks:
            try:
                action(sink)
            except Exception as error:
                warn_once(
                    f"The metrics sink {sinks.kind_of(sink).__name__} failed, and training goes on: "
                    f"{explain(error)}",
                    (id(self), id(sink), type(sink)),
                )


def _routine() -> float | None:
    for tracker in list(_busy):
        del _busy[tracker]  # before sending, so that a row added meanwhile marks it busy again
        tracker._send()
        if tracker._open:
            _busy[tracker] = None
    return 1 if _busy else None


def finish_all() -> None:
    for tracker in [*_unfinished, *_busy]:
        tracker.finish()
    if _worker is not None:
        _worker.call(lambda: None, 60)  # waits for the rows that are being sent
        _worker.stop(2)
