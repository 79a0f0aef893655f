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
from ezpz_nb.history.storage.runfile import ParsedRow, ResumeMark, Segments
from ezpz_nb.history.storage.timeline import Timeline
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import format_number, name_ranks_briefly, name_values

if TYPE_CHECKING:
    import pandas as pd

STATISTICS = ("mean", "std", "min", "max")
_FLAG_ATTRS = ("value", "step", "rank", "count", "ranks")  # the rest of a flag is for its notice

# While a table is built, each metric has an array of records, with these rows and a column for each value.
_RECORD_SIZE = 8
_RANK, _SEGMENT, _STEP, _PASS, _REPEAT, _X, _TIME, _VALUE = range(_RECORD_SIZE)


@dataclass(frozen=True)
class Column:
    """Every value of one metric, rank by rank, each rank's in the order logged."""

    rank: np.ndarray
    segment: np.ndarray  # how many restores came before
    pass_number: np.ndarray  # it also rises, for all ranks, at a restore after which steps are repeated
    step: np.ndarray
    repeat: np.ndarray  # tells apart the rows of one step and pass
    x: np.ndarray  # on this rank's `Timeline` in this segment
    time: np.ndarray
    value: np.ndarray
    is_integer: bool

    def where(self, mask: np.ndarray | slice) -> Column:
        arrays = {name: field[mask] for name, field in vars(self).items() if name != "is_integer"}
        return replace(self, **arrays)


def _records_by_rank(numbers: array[float]) -> np.ndarray:
    records = np.frombuffer(numbers).reshape(-1, _RECORD_SIZE)
    return records[np.argsort(records[:, _RANK], kind="stable")].T


def _changes(values: np.ndarray) -> np.ndarray:
    """True for the first value, and wherever one differs from the one before. None may be negative."""
    return np.diff(values, prepend=-1) != 0


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and the inverse that `np.unique(labels, axis=1)` would give."""
    order = np.lexsort(labels[::-1])
    labels = labels[:, order]
    is_new = np.concatenate(([True], (labels[:, 1:] != labels[:, :-1]).any(axis=0)))
    inverse = np.empty_like(order)
    inverse[order] = np.cumsum(is_new) - 1
    return order[is_new], inverse


def _running_count(events: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """At each index, how many `events` there have been after the latest of `resets`."""
    total = np.cumsum(events)
    total_at_reset = np.maximum.accumulate(np.where(resets, total, 0))
    return total - total_at_reset  # type: ignore[no-any-return]


def _segments_that_repeat(records: np.ndarray) -> list[float]:
    """The segments in which some rank begins at a step that some rank had reached in the one before."""
    if not records[_SEGMENT].any():
        return []
    # Each rank's records of one segment are next to each other.
    starts = np.flatnonzero(_changes(records[_RANK]) | _changes(records[_SEGMENT]))
    ends = np.append(starts[1:], records.shape[1]) - 1
    segments = records[_SEGMENT, starts]
    first_steps = records[_STEP, starts]
    last_steps = records[_STEP, ends]
    in_order = np.unique(segments).tolist()
    return [
        later
        for earlier, later in zip(in_order, in_order[1:])
        if first_steps[segments == later].min() <= last_steps[segments == earlier].max()
    ]


def _continue_passes(all_records: list[np.ndarray], repeating: list[float]) -> None:
    """Each segment counts its passes from 0. Make one that repeats no step go on in the pass before it."""
    segments: set[float] = set()
    for records in all_records:
        segments.update(np.unique(records[_SEGMENT]).tolist())
    in_order = sorted(segments)
    for earlier, later in zip(in_order, in_order[1:]):
        if later in repeating:
            continue
        last_pass = max(
            records[_PASS, records[_SEGMENT] == earlier].max(initial=0) for records in all_records
        )
        for records in all_records:
            records[_PASS, records[_SEGMENT] == later] += last_pass


def _column(records: np.ndarray, began_with_integer: bool, repeating: list[float]) -> Column:
    rank, segment, step, pass_number, repeat = records[:_X].astype(np.int64)
    x, time, value = records[_X:]
    # A restore that repeats steps begins a new attempt. The ranks ended the attempt before it at different
    # steps, so its number goes in the high bits of the pass, and no row has values of two attempts.
    attempt = np.searchsorted(repeating, segment, side="right").astype(np.int64)
    pass_number += attempt << 32
    has_several_ranks = rank[0] != rank[-1]
    if has_several_ranks and (pass_number.any() or repeat.any()):
        pass_number, repeat = _line_up_ranks(rank, attempt, step, pass_number, repeat)
    is_integer = began_with_integer and bool(np.all((np.abs(value) <= 2**53) & (value == np.floor(value))))
    return Column(rank, segment, pass_number, step, repeat, x, time, value, is_integer)


def _line_up_ranks(
    rank: np.ndarray, attempt: np.ndarray, step: np.ndarray, pass_number: np.ndarray, repeat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each value the pass and the repeat that the matching value has on the lowest rank.

    A rank's passes depend on what else it logs, so values are matched by this metric's steps alone.
    """
    is_first = _changes(rank) | _changes(attempt)
    step_change = np.diff(step, prepend=step[0])
    own_pass = _running_count(step_change < 0, resets=is_first)
    own_repeat = _running_count(step_change == 0, resets=is_first | (step_change != 0))
    on_lowest_rank, group_of_value = _distinct(np.stack([attempt, own_pass, step, own_repeat]))
    pass_number = pass_number[on_lowest_rank]
    step = step[on_lowest_rank]
    repeat = repeat[on_lowest_rank]
    # Where the ranks' passes differ, two groups could get the same row. The later one then gets the next.
    order = np.lexsort((repeat, step, pass_number))
    same_step = np.concatenate(([False], (np.diff(pass_number[order]) == 0) & (np.diff(step[order]) == 0)))
    same_row = same_step & ~_changes(repeat[order])
    repeat[order] += _running_count(same_row, resets=~same_step)
    return pass_number[group_of_value], repeat[group_of_value]


@dataclass(frozen=True)
class Table:
    """All of a run's values, as one column a metric."""

    columns: dict[str, Column]

    @classmethod
    def from_rows(
        cls, rows: Iterable[ParsedRow], first: Sequence[str] = (), segments: Segments | None = None
    ) -> Table:
        """The metrics in `first` come first, then rank 0's in the order logged, and then the rest."""
        segments = segments or Segments()
        numbers: dict[str, array[float]] = {}  # by metric, its records one after the other
        key_order: dict[str, object] = dict.fromkeys(first)
        began_with_integer = {}
        timelines: dict[tuple[int, int], Timeline] = defaultdict(Timeline)  # by rank and segment
        for step, rank, time, metrics in rows:
            if isinstance(metrics, ResumeMark):
                segments.enter(rank, metrics.cluster)
            if not metrics:
                continue
            segment = segments.by_rank.get(rank, 0)
            position = timelines[rank, segment].place(step, tuple(metrics))
            record = (rank, segment, step, position.pass_number, position.repeat, step + position.shift, time)
            for key, value in metrics.items():
                if key not in numbers:
                    numbers[key] = array("d")
                    began_with_integer[key] = type(value) is int
                numbers[key].extend(record)
                numbers[key].append(value)
            if rank == 0:
                key_order.update(metrics)
        keys = [key for key in {**key_order, **numbers} if key in numbers]
        records = {key: _records_by_rank(numbers.pop(key)) for key in keys}
        repeating = sorted({segment for each in records.values() for segment in _segments_that_repeat(each)})
        _continue_passes(list(records.values()), repeating)
        return cls({key: _column(records[key], began_with_integer[key], repeating) for key in keys})

    def values_of(self, rank: int) -> dict[str, list[float]]:
        found = {}
        for key, column in self.columns.items():
            values = column.value[column.rank == rank]
            if column.is_integer:
                values = values.astype(np.int64)
            if len(values):
                found[key] = values.tolist()
        return found

    def flags(self) -> dict[str, dict[str, Any]]:
        """For each metric that was ever NaN or infinite: the first such step, and its ranks."""
        found = {}
        for key, column in self.columns.items():
            bad = column.where(~np.isfinite(column.value))
            if len(bad.value):
                first = np.lexsort((bad.rank, bad.repeat, bad.step, bad.pass_number))[0]
                in_same_pass = bad.pass_number == bad.pass_number[first]
                at_first_step = bad.where(in_same_pass & (bad.step == bad.step[first]))
                ranks, earliest = np.unique(at_first_step.rank, return_index=True)
                found[key] = {
                    "value": format_number(bad.value[first]),
                    "step": int(bad.step[first]),
                    "rank": int(bad.rank[first]),
                    "count": len(bad.value),
                    "ranks": ranks.tolist(),
                    "values": name_values(at_first_step.value[earliest]),
                    "logged_by": name_ranks_briefly(ranks.tolist()),
                }
        return found

    def after_warmup(self, warmup: float) -> Table:
        """Without the first `warmup` steps, or that fraction of them if it is below 1."""
        if warmup is None:
            return self
        if not isinstance(warmup, (int, float)) or not 0 <= warmup < 2**53:
            raise UsageError(f"warmup must be a number of steps, or a fraction below 1, not {warmup!r}.")
        if not warmup or not self.columns:
            return self
        index, rows_of = self._index(per_rank=False)
        skipped = int(warmup * len(index["step"]) if warmup < 1 else warmup)
        later = {key: column.where(rows_of[key] >= skipped) for key, column in self.columns.items()}
        return Table({key: column for key, column in later.items() if len(column.value)})

    def frame(self, per_rank: bool = False) -> pd.DataFrame:
        import pandas as pd

        index, rows_of = self._index(per_rank)
        size = len(index["step"])
        data = {"step": index["step"]}
        if per_rank:
            data["rank"] = index["rank"]
        reserved = set(data)
        if not per_rank:
            reserved.update(f"{key}/{name}" for key in self.columns for name in STATISTICS)
        for key, column in self.columns.items():
            label = key
            while label in reserved or (label != key and label in self.columns):
                label += "_"
            rows = rows_of[key]
            if per_rank:
                data[label] = _fill_rows(column.value, rows, size, column.is_integer)
            else:
                lowest_rank = column.rank == column.rank[0]
                data[label] = _fill_rows(
                    column.value[lowest_rank], rows[lowest_rank], size, column.is_integer
                )
                data.update(_statistics(key, column.value, rows, size))
        frame = pd.DataFrame(data)
        if flags := self.flags():
            frame.attrs["not_finite"] = {
                key: {name: flag[name] for name in _FLAG_ATTRS} for key, flag in flags.items()
            }
        return frame

    def to_run(self, name: str) -> RunCurves:
        """The curves that a live dashboard would have drawn."""
        pieces = []  # each has the values of one metric on one rank in one segment
        for key, column in self.columns.items():
            starts = np.flatnonzero(_changes(column.rank) | _changes(column.segment)).tolist()
            for start, stop in zip(starts, [*starts[1:], len(column.rank)]):
                segment = int(column.segment[start])
                # After a restore, the earliest row decides where the segment is drawn, so it must come first.
                order = (segment, column.time[start] if segment else 0)
                pieces.append((order, key, slice(start, stop)))
        run = RunCurves(name)
        for (segment, _), key, rows in sorted(pieces, key=lambda piece: piece[0]):
            part = self.columns[key].where(rows)
            steps = part.step.astype(np.float64)
            series = np.stack([Axis().place(steps), steps, part.value, part.x])
            run.extend(key, int(part.rank[0]), series, (float(part.time[0]), float(part.time[-1])), segment)
        return run

    def _index(self, per_rank: bool) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return the labels of a frame's rows, by field; and by metric, the row of each of its values."""
        fields = ["pass_number", "step", "repeat"]
        if per_rank:
            fields.append("rank")
        if not self.columns:
            return {name: np.empty(0, np.int64) for name in fields}, {}
        columns = self.columns.values()
        labels = np.array([np.concatenate([getattr(column, name) for column in columns]) for name in fields])
        firsts, rows = _distinct(labels)
        ends = np.cumsum([len(column.value) for column in columns])
        return dict(zip(fields, labels[:, firsts])), dict(zip(self.columns, np.split(rows, ends[:-1])))


def _fill_rows(values: np.ndarray, rows: np.ndarray, size: int, is_integer: bool = False) -> np.ndarray:
    """A frame's column of `size` rows, with `values` in `rows` and NaN in the others."""
    filled = np.full(size, np.nan)
    filled[rows] = values
    if is_integer and len(rows) == size:
        return filled.astype(np.int64)
    return filled


def _statistics(key: str, values: np.ndarray, rows: np.ndarray, size: int) -> dict[str, np.ndarray]:
    """Over the ranks that logged at each row, as NumPy gives them: a logged NaN makes all four NaN."""
    order = np.argsort(rows, kind="stable")
    values = values[order]
    rows = rows[order]
    starts = np.flatnonzero(_changes(rows))
    counts = np.diff(starts, append=len(rows))
    with np.errstate(all="ignore"):
        mean = np.add.reduceat(values, starts) / counts
        std = np.sqrt(np.add.reduceat((values - np.repeat(mean, counts)) ** 2, starts) / counts)
        found = mean, std, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return {
        f"{key}/{name}": _fill_rows(result, rows[starts], size) for name, result in zip(STATISTICS, found)
    }
