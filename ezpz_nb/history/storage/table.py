"""A run's rows as columns, and as DataFrames."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ezpz_nb.history.storage.curve import Axis
from ezpz_nb.history.storage.run_curves import RunCurves
from ezpz_nb.history.storage.runfile import Legs, ParsedRow, Resumed
from ezpz_nb.history.storage.timeline import Timeline
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import format_number, name_ranks_briefly, name_values

if TYPE_CHECKING:
    import pandas as pd

STATISTICS = ("mean", "std", "min", "max")
_FLAG_ATTRS = ("value", "step", "rank", "count", "ranks")  # the rest of a flag is for its notice


@dataclass(frozen=True)
class Column:
    """Every value of one metric, rank by rank, each rank's in the order logged."""

    rank: np.ndarray
    leg: np.ndarray  # how many restores came before
    lap: np.ndarray  # the run's pass, which also rises for all ranks in a leg that repeats steps
    step: np.ndarray
    repeat: np.ndarray  # tells apart the rows of one step and pass
    x: np.ndarray  # on this rank's `Timeline` in this leg
    time: np.ndarray
    value: np.ndarray
    whole: bool  # whether integers were logged

    def where(self, mask: np.ndarray | slice) -> Column:
        return replace(self, **{name: field[mask] for name, field in vars(self).items() if name != "whole"})


def _by_rank(numbers: array[float]) -> np.ndarray:
    records = np.frombuffer(numbers).reshape(-1, 8)
    return records[np.argsort(records[:, 0], kind="stable")].T


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first column with each label, in the labels' order; and each column's place in that order."""
    order = np.lexsort(labels[::-1])
    labels = labels[:, order]
    is_new = np.concatenate(([True], (labels[:, 1:] != labels[:, :-1]).any(axis=0)))
    places = np.empty_like(order)
    places[order] = np.cumsum(is_new) - 1
    return order[is_new], places


def _count(events: np.ndarray, since: np.ndarray) -> np.ndarray:
    """How many `events` there have been since the last place where `since` holds."""
    total = np.cumsum(events)
    return total - np.maximum.accumulate(np.where(since, total, 0))  # type: ignore[no-any-return]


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


def _go_on_over_legs(records: list[np.ndarray], going_back: list[float]) -> None:
    """Each leg counts its passes from 0. One that repeats no step goes on in the last pass before it."""
    legs = sorted({leg for each in records for leg in np.unique(each[1]).tolist()})
    for old, new in zip(legs, legs[1:]):
        if new not in going_back:
            reached = max(each[3, each[1] == old].max(initial=0) for each in records)
            for each in records:
                each[3, each[1] == new] += reached


def _column(records: np.ndarray, whole: bool, going_back: list[float]) -> Column:
    rank, leg, step, lap, repeat = records[:5].astype(np.int64)
    x, time, value = records[5:]
    # Rows that a snapshot did not cover end unevenly, and must not share a row with their repeats.
    attempt = np.searchsorted(going_back, leg, side="right").astype(np.int64)
    lap += attempt << 32
    if (lap.any() or repeat.any()) and rank[0] != rank[-1]:
        lap, repeat = _as_on_the_lowest_rank(rank, attempt, step, lap, repeat)
    whole = whole and bool(np.all((np.abs(value) <= 2**53) & (value == np.floor(value))))
    return Column(rank, leg, lap, step, repeat, x, time, value, whole)


def _as_on_the_lowest_rank(
    rank: np.ndarray, attempt: np.ndarray, step: np.ndarray, lap: np.ndarray, repeat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A rank's passes depend on what else it logs, so values are matched by this metric's steps alone."""
    first = (np.diff(rank, prepend=-1) != 0) | (np.diff(attempt, prepend=-1) != 0)
    change = np.diff(step, prepend=step[0])
    own = np.stack([attempt, _count(change < 0, first), step, _count(change == 0, first | (change != 0))])
    lowest, twin = _distinct(own)
    lap, step, repeat = lap[lowest], step[lowest], repeat[lowest]
    # Two values must never land in one row, as they could where the ranks' passes differ.
    order = np.lexsort((repeat, step, lap))
    clashes = np.concatenate(([False], (np.diff(lap[order]) == 0) & (np.diff(step[order]) == 0)))
    repeat[order] += _count(clashes & (np.diff(repeat[order], prepend=-1) == 0), ~clashes)
    return lap[twin], repeat[twin]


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
        axes: dict[tuple[int, int], Timeline] = defaultdict(Timeline)  # by rank and leg, as on live ranks
        for step, rank, time, metrics in rows:
            if isinstance(metrics, Resumed):
                legs.enter(rank, metrics.cluster)
            if not metrics:
                continue
            leg, names = legs.by_rank.get(rank, 0), tuple(metrics)
            place = axes[rank, leg].place(step, names)
            where = (rank, leg, step, place.lap, place.repeat, step + place.shift, time)
            for key, value in metrics.items():
                if key not in numbers:
                    numbers[key], whole[key] = array("d"), type(value) is int
                numbers[key].extend(where)
                numbers[key].append(value)
            if rank == 0:
                order.update(metrics)
        keys = [key for key in {**order, **numbers} if key in numbers]
        records = {key: _by_rank(numbers.pop(key)) for key in keys}
        going_back = sorted({leg for each in records.values() for leg in _legs_that_go_back(each)})
        _go_on_over_legs(list(records.values()), going_back)
        return cls({key: _column(records[key], whole[key], going_back) for key in keys})

    def values_of(self, rank: int) -> dict[str, list[float]]:
        own = {key: column.value[column.rank == rank] for key, column in self.columns.items()}
        return {
            key: (values.astype(np.int64) if self.columns[key].whole else values).tolist()
            for key, values in own.items()
            if len(values)
        }

    def flags(self) -> dict[str, dict[str, Any]]:
        """For each metric that was ever NaN or infinite: the first such step, and who logged one there."""
        found = {}
        for key, column in self.columns.items():
            bad = column.where(~np.isfinite(column.value))
            if len(bad.value):
                first = np.lexsort((bad.rank, bad.repeat, bad.step, bad.lap))[0]
                there = bad.where((bad.lap == bad.lap[first]) & (bad.step == bad.step[first]))
                ranks, earliest = np.unique(there.rank, return_index=True)
                found[key] = {
                    "value": format_number(bad.value[first]),
                    "step": int(bad.step[first]),
                    "rank": int(bad.rank[first]),
                    "count": len(bad.value),
                    "ranks": ranks.tolist(),
                    "values": name_values(there.value[earliest]),
                    "logged_by": name_ranks_briefly(ranks.tolist()),
                }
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
        data = {"step": index[1], **({"rank": index[3]} if per_rank else {})}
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
            frame.attrs["not_finite"] = {
                key: {name: flag[name] for name in _FLAG_ATTRS} for key, flag in flags.items()
            }
        return frame

    def to_run(self, name: str) -> RunCurves:
        """The curves that a live dashboard would have drawn."""
        run, stretches = RunCurves(name), []
        for key, column in self.columns.items():
            starts = np.flatnonzero(np.diff(column.rank, prepend=-1) | np.diff(column.leg, prepend=-1))
            for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(column.rank)]):
                leg = int(column.leg[start])
                stretches.append((leg, column.time[start] if leg else 0, key, start, stop))
        # A leg's earliest row decides where the leg is drawn.
        for leg, _, key, start, stop in sorted(stretches, key=lambda stretch: stretch[:2]):
            part = self.columns[key].where(slice(start, stop))
            steps = part.step.astype(np.float64)
            series = np.stack([Axis().place(steps), steps, part.value, part.x])
            run.extend(key, int(part.rank[0]), series, (float(part.time[0]), float(part.time[-1])), leg)
        return run

    def _index(self, per_rank: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The distinct (lap, step, repeat[, rank]) in order, and the row of each value among them."""
        fields = ("lap", "step", "repeat", "rank")[: 4 if per_rank else 3]
        if not self.columns:
            return np.empty((len(fields), 0), np.int64), {}
        columns = self.columns.values()
        labels = np.array([np.concatenate([getattr(column, name) for column in columns]) for name in fields])
        firsts, rows = _distinct(labels)
        bounds = np.cumsum([len(column.value) for column in columns])
        return labels[:, firsts], dict(zip(self.columns, np.split(rows, bounds[:-1])))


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
