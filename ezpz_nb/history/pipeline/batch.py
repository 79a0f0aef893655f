"""The rows that one rank logged to one run since the last batch, and their form on the wire."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ezpz_nb.history.storage.curve import Axis
from ezpz_nb.history.storage.runfile import format_row
from ezpz_nb.history.storage.timeline import Timeline

Row = tuple[int, float, dict[str, Any]]  # step, time, metrics


@dataclass(frozen=True)
class Batch:
    run: str
    name: str | None
    rank: int
    text: bytes  # the lines for the run's file: each rank formats its own, to spare rank 0
    # By metric, an array with four rows: x on the metric's `Axis`, step, value, x on the run's `Timeline`.
    series: dict[str, np.ndarray]
    times: dict[str, tuple[float, float]]  # by metric, when its first and last value were logged
    config: Any = None  # set in a rank's first batch, in case rank 0 has no History for this run


@dataclass
class Axes:
    """How far one rank has come in a run, from one batch to the next."""

    run: Timeline = field(default_factory=Timeline)
    by_key: dict[str, Axis] = field(default_factory=dict)

    def go_back_before(self, step: int) -> None:
        """The steps from this one on are logged again, which must not begin a new pass."""
        self.run.go_back_before(step)
        for axis in self.by_key.values():
            axis.go_back_before(step)


# The fields of a record in `make_batch`. The values of the call's metrics follow them.
_ORDER, _TIME, _STEP, _SHIFT, _FIRST_VALUE = range(5)


def make_batch(run: str, name: str | None, rank: int, rows: list[Row], axes: Axes) -> Batch:
    # Calls that log the same metrics are grouped, so that each group becomes an array in one go.
    records_by_keys: dict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
    lines = []
    place = axes.run.place
    for order, (step, time, metrics) in enumerate(rows):
        keys = tuple(metrics)
        values = tuple(metrics.values())
        lines.append(format_row(step, rank, time, keys, values))
        records_by_keys[keys].append((order, time, step, place(step, keys).shift, *values))

    pieces_by_key: dict[str, list[np.ndarray]] = {}
    for keys, records in records_by_keys.items():
        fields = np.array(records, dtype=np.float64).T
        for value_field, key in enumerate(keys, _FIRST_VALUE):
            pieces_by_key.setdefault(key, []).append(fields[[_ORDER, _TIME, _STEP, _SHIFT, value_field]])

    series = {}
    times = {}
    for key, pieces in pieces_by_key.items():
        fields = pieces[0]
        if len(pieces) > 1:
            fields = np.concatenate(pieces, axis=1)
            fields = fields[:, np.argsort(fields[_ORDER])]
        steps = fields[_STEP]
        x = axes.by_key.setdefault(key, Axis()).place(steps)
        series[key] = np.array([x, steps, fields[_FIRST_VALUE], steps + fields[_SHIFT]])
        times[key] = (float(fields[_TIME, 0]), float(fields[_TIME, -1]))
    return Batch(run, name, rank, "".join(lines).encode("ascii"), series, times)


def encode(batch: Batch) -> bytes:
    """A line of JSON, then each series as float64, and then the lines for the run's file."""
    keys = [[key, series.shape[1], *batch.times[key]] for key, series in batch.series.items()]
    header = json.dumps([batch.run, batch.name, batch.rank, keys, batch.config]).encode("ascii")
    arrays = [series.astype("<f8").tobytes() for series in batch.series.values()]
    return b"".join([header, b"\n", *arrays, batch.text])


def decode(message: bytes) -> Batch:
    """Raises ValueError if the message is not a batch. No pickle is used: anyone can write to the store."""
    try:
        offset = message.index(b"\n") + 1
        run, name, rank, keys, config = json.loads(message[:offset])
        series = {}
        times = {}
        for key, count, first, last in keys:
            if count < 1:
                raise ValueError("an empty series")
            series[str(key)] = np.frombuffer(message, "<f8", 4 * count, offset).reshape(4, count)
            times[str(key)] = (float(first), float(last))
            offset += series[str(key)].nbytes
        if name is not None:
            name = str(name)
        return Batch(str(run), name, int(rank), message[offset:], series, times, config)
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error
