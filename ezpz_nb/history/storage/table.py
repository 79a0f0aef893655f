"""A run's rows as columns, and as DataFrames."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ezpz_nb.history.storage.curve import Axis
from ezpz_nb.history.storage.run_curves import RunCurves
from ezpz_nb.history.storage.runfile import Legs, ParsedRow, Resumed
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import format_number

if TYPE_CHECKING:
    import pandas as pd

STATISTICS = ("mean", "std", "min", "max")


@dataclass(frozen=True)
class Column:
    """Every value of one metric, rank by rank, each rank's in the order logged."""

    rank: np.ndarray
    leg: np.ndarray  # how many restores came before
    lap: np.ndarray  # rises when this rank's step fails to, and for all ranks in a leg that repeats steps
    step: np.ndarray
    time: np.ndarray
    value: np.ndarray
    whole: bool  # whether integers were logged

    def where(self, mask: np.ndarray) -> Column:
        fields = self.rank, self.leg, self.lap, self.step, self.time, self.value
        rank, leg, lap, step, time, value = (field[mask] for field in fields)
        return Column(rank, leg, lap, step, time, value, self.whole)


def _by_rank(numbers: array[float]) -> np.ndarray:
    records = np.frombuffer(numbers).reshape(-1, 5)
    return records[np.argsort(records[:, 0], kind="stable")].T


def _legs_that_go_back(records: np.ndarray) -> list[float]:
    """Those in which some rank begins at a step that some rank had reached before."""
    rank, leg, step = records[:3]
    if not leg.any():
        return []
    starts = np.flatnonzero((np.diff(rank, prepend=-1) != 0) | (np.diff(leg, prepend=-1) != 0))
    legs, firsts, lasts = leg[starts], step[starts], step[np.append(starts[1:], len(step)) - 1]
    order = np.unique(legs).tolist()
    pairs = zip(order, order[1:])
    return [new for old, new in pairs if firsts[legs == new].min() <= lasts[legs == old].max()]


def _column(records: np.ndarray, whole: bool, going_back: list[float]) -> Column:
    rank, leg, step, time, value = records
    # Rows that a snapshot did not cover end unevenly, and must not share a row with their repeats.
    attempt = np.searchsorted(going_back, leg, side="right")
    first = (np.diff(rank, prepend=-1) != 0) | (np.diff(attempt, prepend=-1) != 0)
    laps = np.cumsum(np.concatenate(([False], step[1:] <= step[:-1])))
    laps -= np.maximum.accumulate(np.where(first, laps, 0))
    laps += attempt.astype(np.int64) << 32
    whole = whole and bool(np.all((np.abs(value) <= 2**53) & (value == np.floor(value))))
    return Column(
        rank.astype(np.int64), leg.astype(np.int64), laps, step.astype(np.int64), time, value, whole
    )


@dataclass(frozen=True)
class Table:
    """All of a run's values, as one column a metric."""

    columns: dict[str, Column]

    @classmethod
    def from_rows(
        cls, rows: Iterable[ParsedRow], first: Sequence[str] = (), legs: Legs | None = None
    ) -> Table:
        legs = legs or Legs()
        numbers: dict[str, array[float]] = {}
        order: dict[str, object] = dict.fromkeys(first)  # then rank 0's, whichever rank came first
        whole = {}
        for step, rank, time, metrics in rows:
            if isinstance(metrics, Resumed):
                legs.enter(rank, metrics.cluster)
            leg = legs.by_rank.get(rank, 0)
            for key, value in metrics.items():
                if key not in numbers:
                    numbers[key], whole[key] = array("d"), type(value) is int
                numbers[key].extend((rank, leg, step, time, value))
            if rank == 0:
                order.update(metrics)
        keys = [key for key in {**order, **numbers} if key in numbers]
        records = {key: _by_rank(numbers.pop(key)) for key in keys}
        going_back = sorted({leg for each in records.values() for leg in _legs_that_go_back(each)})
        return cls({key: _column(records[key], whole[key], going_back) for key in keys})

    def values_of(self, rank: int) -> dict[str, list[float]]:
        own = {key: column.value[column.rank == rank] for key, column in self.columns.items()}
        return {
            key: (values.astype(np.int64) if self.columns[key].whole else values).tolist()
            for key, values in own.items()
            if len(values)
        }

    def flags(self) -> dict[str, dict[str, Any]]:
        """For each metric that was ever NaN or infinite: the first such value, its step and its rank."""
        found = {}
        for key, column in self.columns.items():
            bad = column.where(~np.isfinite(column.value))
            if len(bad.value):
                first = np.lexsort((bad.rank, bad.step, bad.lap))[0]
                place = {"step": int(bad.step[first]), "rank": int(bad.rank[first])}
                found[key] = {"value": format_number(bad.value[first]), **place, "count": len(bad.value)}
        return found

    def after_warmup(self, warmup: float) -> Table:
        """Without the first `warmup` steps, or that fraction of them if it is below 1."""
        if not isinstance(warmup, (int, float, type(None))) or not 0 <= (warmup or 0) < 2**53:
            raise UsageError(f"warmup must be a number of steps, or a fraction below 1, not {warmup!r}.")
        if not warmup or not self.columns:
            return self
        index, places = self._index(per_rank=False)
        skipped = int(warmup * index.shape[1] if warmup < 1 else warmup)
        kept = {key: column.where(places[key] >= skipped) for key, column in self.columns.items()}
        return Table({key: column for key, column in kept.items() if len(column.value)})

    def frame(self, per_rank: bool = False) -> pd.DataFrame:
        import pandas as pd

        index, places = self._index(per_rank)
        size = index.shape[1]
        data = {"step": index[1], **({"rank": index[2]} if per_rank else {})}
        reserved = {*data, *(f"{key}/{name}" for key in self.columns for name in STATISTICS if not per_rank)}
        for key, column in self.columns.items():
            label = key
            while label in reserved or (label != key and label in self.columns):
                label += "_"
            own = slice(None) if per_rank else column.rank == column.rank[0]
            data[label] = _spread_out(column.value[own], places[key][own], size, column.whole)
            if not per_rank:
                data.update(_statistics(key, column.value, places[key], size))
        frame = pd.DataFrame(data)
        if flags := self.flags():
            frame.attrs["not_finite"] = flags
        return frame

    def to_run(self, name: str) -> RunCurves:
        """The curves that a live dashboard would have drawn."""
        run = RunCurves(name)
        for key, column in self.columns.items():
            starts = np.flatnonzero(np.diff(column.rank, prepend=-1) | np.diff(column.leg, prepend=-1))
            stretches = zip(column.leg[starts].tolist(), starts, [*starts[1:], len(column.rank)])
            for leg, start, stop in sorted(stretches):
                steps = column.step[start:stop].astype(np.float64)
                series = np.stack([Axis().place(steps), steps, column.value[start:stop]])
                times = (float(column.time[start]), float(column.time[stop - 1]))
                run.extend(key, int(column.rank[start]), series, times, leg)
        return run

    def _index(self, per_rank: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The distinct (lap, step[, rank]) in order, and the row of each column's values among them."""
        fields = ("lap", "step", "rank")[: 3 if per_rank else 2]
        if not self.columns:
            return np.empty((len(fields), 0), np.int64), {}
        columns = self.columns.values()
        labels = np.array([np.concatenate([getattr(column, name) for column in columns]) for name in fields])
        order = np.lexsort(labels[::-1])
        labels = labels[:, order]
        is_new = np.concatenate(([True], (labels[:, 1:] != labels[:, :-1]).any(axis=0)))
        rows = np.empty_like(order)
        rows[order] = np.cumsum(is_new) - 1
        bounds = np.cumsum([len(column.value) for column in columns])
        return labels[:, is_new], dict(zip(self.columns, np.split(rows, bounds[:-1])))


def _spread_out(values: np.ndarray, rows: np.ndarray, size: int, whole: bool = False) -> np.ndarray:
    filled = np.full(size, np.nan)
    filled[rows] = values
    return filled.astype(np.int64) if whole and len(rows) == size else filled


def _statistics(key: str, values: np.ndarray, rows: np.ndarray, size: int) -> dict[str, np.ndarray]:
    """Over the ranks that logged at each row, as NumPy gives them: a logged NaN makes all four NaN."""
    order = np.argsort(rows, kind="stable")
    values, rows = values[order], rows[order]
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    counts = np.diff(starts, append=len(rows))
    with np.errstate(all="ignore"):
        mean = np.add.reduceat(values, starts) / counts
        std = np.sqrt(np.add.reduceat((values - np.repeat(mean, counts)) ** 2, starts) / counts)
        found = mean, std, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return {
        f"{key}/{name}": _spread_out(result, rows[starts], size) for name, result in zip(STATISTICS, found)
    }
