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
from ezpz_nb.history.notices import explain, warn, warn_once
from ezpz_nb.history.sinks import mlflow_sink, wandb_setup
from ezpz_nb.history.worker import Worker, batch_interval
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

    # A row for the sinks alone, or a rank and its series: by key, rows that begin with x, step and value.
    _Item = dict[str, Any] | tuple[int, Mapping[str, np.ndarray]]

_BACKLOG_LIMIT = 1_000_000  # values
_worker: list[Worker] = []
_busy: dict[Tracker, None] = {}  # those with rows still to send
_unfinished: dict[Tracker, None] = {}


def open_sinks(
    backends: Any, project: str | None, config: Any, name: str | None, outdir: Path | None = None
) -> Callable[[Callable[[], Path]], list[Any]]:
    """Check `backends` now, on every rank.

    The function that is returned opens them, on rank 0. It takes one that makes and returns the run's file.
    """
    if backends is None:
        backends = ["wandb"] if project or wandb_setup.active_run() is not None else []
        backends += ["mlflow"] if mlflow_sink.active_run(only_ours=True) else []
    elif isinstance(backends, str):
        backends = backends.split(",")
    elif not isinstance(backends, (list, tuple, set)):
        backends = [backends]
    chosen = [item.strip().lower() if isinstance(item, str) else item for item in backends]
    for item in chosen:
        is_sink = callable(getattr(item, "log", None)) and callable(getattr(item, "finish", None))
        if not is_sink and item not in ("wandb", "tensorboard", "mlflow", "none", ""):
            raise UsageError(
                f'Unknown backend {item!r}: choose "wandb", "tensorboard", "mlflow" or "none", '
                "or pass an object with log(row, step) and finish()."
            )
    use_wandb = "wandb" in chosen and not wandb_setup.is_disabled()

    def tensorboard(path: Path) -> sinks.TensorBoardSink:
        root = os.environ.get("TENSORBOARD_DIR")
        return sinks.TensorBoardSink(Path(root, path.parent.name) if root else path.parent / "tensorboard")

    def open_all(run_file: Callable[[], Path]) -> list[Any]:
        opened = [item for item in chosen if not isinstance(item, str)]
        for label, wanted, make in (
            ("W&B", use_wandb, lambda: sinks.WandbSink(project, config, name, outdir=outdir)),
            ("TensorBoard", "tensorboard" in chosen, lambda: tensorboard(run_file())),
            ("MLflow", "mlflow" in chosen, lambda: sinks.MlflowSink(project, config, name, outdir)),
        ):
            try:
                opened += [make()] if wanted else []
            except Exception as error:
                warn_once(f"Training goes on without {label}, which did not start: {explain(error)}")
        return opened

    return open_all


def combine(by_key: Mapping[str, Mapping[int, float]], with_spread: bool) -> dict[str, float]:
    """One step's row: the lowest rank's value of each metric, and its statistics over the ranks."""
    row = {}
    for key, by_rank in by_key.items():
        row[key] = by_rank[min(by_rank)]
        if with_spread:
            values = list(by_rank.values())
            mean = sum(values) / len(values)
            deviation = math.sqrt(sum((value - mean) * (value - mean) for value in values) / len(values))
            low, high = (math.nan,) * 2 if any(map(math.isnan, values)) else (min(values), max(values))
            for statistic, value in (("mean", mean), ("std", deviation), ("min", low), ("max", high)):
                row.setdefault(f"{key}/{statistic}", value)
    return row


class Tracker:
    """`history.tracker`. Without sinks, and on ranks other than 0, it does nothing."""

    def __init__(self, opened: list[Any], world_size: int) -> None:
        self._world_size = world_size
        self._inbox: deque[_Item] = deque()
        self._added = self._taken = 0
        self._open: dict[tuple[float, float], tuple[float, dict[str, dict[int, float]]]] = {}
        self.sinks: list[Any] = []
        self.use(opened)

    def use(self, opened: list[Any]) -> None:
        if opened:
            if not _worker:
                _worker.append(Worker("ezpz-metrics-sinks", _routine))
            if any(
                not isinstance(sink, (sinks.WandbSink, sinks.MlflowSink)) or sink.owned for sink in opened
            ):
                _unfinished[self] = None
        self.sinks = sinks.prefer_open(opened, self.sinks)

    def log(self, row: Mapping[str, Any]) -> None:
        """Send anything that the sinks accept, such as an image or text, to them alone."""
        self._put(dict(row), len(row))

    def watch(self, model: Any, **options: Any) -> None:
        """Have the sinks that can, such as W&B, record the model's gradients or weights."""
        if self.sinks and not any(hasattr(sink, "watch") for sink in self.sinks):
            warn_once("None of this run's sinks can watch a model. A newly opened W&B sink can.")
        self._tell_sinks(lambda sink: sink.watch(model, **options) if hasattr(sink, "watch") else None)

    def add(self, rank: int, by_key: Mapping[str, np.ndarray]) -> None:
        self._put((rank, by_key), sum(series.shape[1] for series in by_key.values()))

    def flush(self, timeout: float = 60) -> None:
        """Send the steps that are still held back for a slower rank."""
        if self.sinks:
            _worker[0].call(lambda: self._send(everything=True), timeout)

    def finish(self, timeout: float = 120) -> None:
        """Flush and close the sinks."""
        if self.sinks and not _worker[0].call(self._finish, timeout):
            warn(f"A metrics sink had not finished after {timeout:g} s. The run's own file is complete.")
        _unfinished.pop(self, None)

    def _put(self, item: _Item, size: int) -> None:
        if not self.sinks:
            return
        if self._added - self._taken > _BACKLOG_LIMIT:
            warn_once("A metrics sink cannot keep up, and will miss steps. The run's own file has them all.")
            return
        self._added += size
        self._inbox.append(item)
        _busy[self] = None
        _worker[0].poke()

    def _send(self, everything: bool = False) -> None:
        now = time.monotonic()
        for _ in range(len(self._inbox)):
            item = self._inbox.popleft()
            if isinstance(item, dict):
                self._taken += len(item)
                self._log(item, None)
                continue
            rank, logged = item
            for key, series in logged.items():
                for x, step, value in series[:3].T.tolist():
                    by_rank = self._open.setdefault((x, step), (now, {}))[1].setdefault(key, {})
                    self._taken += rank in by_rank  # logged twice at one step: the later value stands
                    by_rank[rank] = value
        overdue = now - 4 - 2 * batch_interval(self._world_size)
        for place in sorted(self._open):
            since, by_key = self._open[place]
            counts = [len(by_rank) for by_rank in by_key.values()]
            if not everything and since > overdue and min(counts) < self._world_size:
                break
            del self._open[place]
            self._taken += sum(counts)
            self._log(combine(by_key, self._world_size > 1), int(place[1]))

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
        del _busy[tracker]  # first, so that a row added meanwhile enters it again
        tracker._send()
        if tracker._open:
            _busy[tracker] = None
    return 1 if _busy else None


def finish_all() -> None:
    for tracker in [*_unfinished, *_busy]:
        tracker.finish()
    for worker in _worker:
        worker.call(lambda: None, 60)  # lets rows that are on their way arrive
        worker.stop(2)
