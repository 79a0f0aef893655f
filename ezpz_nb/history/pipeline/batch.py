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
    series: dict[str, np.ndarray]  # by key, four rows: x on its own `Axis`, step, value, x in the run
    times: dict[str, tuple[float, float]]  # by key, when its first and last value were logged
    config: Any = None  # in a rank's first batch, for a run that rank 0 has no History of


@dataclass
class Axes:
    """How far one rank has come in a run, from one batch to the next."""

    run: Timeline = field(default_factory=Timeline)
    by_key: dict[str, Axis] = field(default_factory=dict)


def make_batch(run: str, name: str | None, rank: int, rows: list[Row], axes: Axes) -> Batch:
    by_keys: dict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
    lines, place = [], axes.run.place
    for order, (step, time, metrics) in enumerate(rows):
        keys, values = tuple(metrics), tuple(metrics.values())
        lines.append(format_row(step, rank, time, keys, values))
        by_keys[keys].append((order, time, step, place(step, keys).shift, *values))
    parts: dict[str, list[np.ndarray]] = {}
    for keys, records in by_keys.items():
        table = np.array(records, dtype=np.float64).T
        for index, key in enumerate(keys, 4):
            parts.setdefault(key, []).append(table[[0, 1, 2, index, 3]])
    series, times = {}, {}
    for key, pieces in parts.items():
        table = pieces[0]
        if len(pieces) > 1:
            table = np.concatenate(pieces, axis=1)
            table = table[:, np.argsort(table[0])]
        times[key] = (float(table[1, 0]), float(table[1, -1]))
        table[1] = axes.by_key.setdefault(key, Axis()).place(table[2])
        table[4] += table[2]
        series[key] = table[1:]
    return Batch(run, name, rank, "".join(lines).encode("ascii"), series, times)


def encode(batch: Batch) -> bytes:
    keys = [[key, table.shape[1], *batch.times[key]] for key, table in batch.series.items()]
    head = json.dumps([batch.run, batch.name, batch.rank, keys, batch.config]).encode("ascii")
    return b"".join(
        [head, b"\n", *(table.astype("<f8").tobytes() for table in batch.series.values()), batch.text]
    )


def decode(message: bytes) -> Batch:
    """The store takes writes from anyone, so a message is plain data. Raises ValueError if it is not ours."""
    try:
        offset = message.index(b"\n") + 1
        run, name, rank, keys, config = json.loads(message[:offset])
        series, times = {}, {}
        for key, count, first, last in keys:
            if count < 1:
                raise ValueError("an empty series")
            series[str(key)] = np.frombuffer(message, "<f8", 4 * count, offset).reshape(4, count)
            times[str(key)] = (float(first), float(last))
            offset += 32 * count
        return Batch(
            str(run), None if name is None else str(name), int(rank), message[offset:], series, times, config
        )
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error
