"""One metric of all ranks in bounded memory, with every spike kept."""

from __future__ import annotations

import base64
import math
from collections import deque

import numpy as np

from ezpz_nb.protocol.metrics import CurveView, Flag
from ezpz_nb.views.text import format_number, plain

KEPT_BUCKETS = 1024
_PENDING_LIMIT = 20_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# A bucket stands for a stretch of x. The band covers all ranks, and the rest is the line's rank alone.
# Buckets merge in any order, so ranks need not be in step.
X, LOW, HIGH, X_AT_MIN, MIN, X_AT_MAX, MAX, SUM, COUNT = range(9)


class Axis:
    """Where one metric's steps are drawn. When steps start again, as in each epoch, x goes on."""

    def __init__(self) -> None:
        self.step = -np.inf
        self.offset = 0.0

    def place(self, steps: np.ndarray) -> np.ndarray:
        falls = np.concatenate(([self.step], steps[:-1])) - steps
        offsets = self.offset + np.cumsum(np.where(falls > 0, falls + 1, 0))
        self.step, self.offset = steps[-1], offsets[-1]
        return steps + offsets


def _merge(buckets: np.ndarray, width: float) -> np.ndarray:
    buckets = buckets[:, np.argsort(buckets[X], kind="stable")]
    slots = buckets[X] // width
    is_start = np.concatenate(([True], slots[1:] != slots[:-1]))
    starts, group = np.flatnonzero(is_start), np.cumsum(is_start) - 1
    merged = buckets[:, starts]
    merged[LOW] = np.minimum.reduceat(buckets[LOW], starts)
    merged[HIGH] = np.maximum.reduceat(buckets[HIGH], starts)
    for pick, value, place in ((np.minimum, MIN, X_AT_MIN), (np.maximum, MAX, X_AT_MAX)):
        merged[value] = pick.reduceat(buckets[value], starts)
        places = np.where(buckets[value] == merged[value][group], buckets[place], np.inf)
        merged[place] = np.minimum.reduceat(places, starts)
    merged[SUM:] = np.add.reduceat(buckets[SUM:], starts, axis=1)
    return merged


def _forget_line(buckets: np.ndarray, where: np.ndarray | slice) -> None:
    buckets[MIN, where], buckets[MAX, where], buckets[SUM:, where] = np.inf, -np.inf, 0


class _Sample:
    """Every rank's value at one recent step, although the ranks' rows arrive at different times."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self.step = 0
        self._wanted_x = -math.inf
        self._found: dict[int, list[float]] = {}  # by rank: step and value

    def add(self, rank: int, series: np.ndarray, latest: dict[int, tuple[float, float]]) -> None:
        if rank in self._found or series[0, -1] < self._wanted_x:
            return
        self._found[rank] = series[1:, np.searchsorted(series[0], self._wanted_x)].tolist()
        if len(self._found) == len(latest):
            self.step = int(self._found[min(self._found)][0])
            self.values, self._found = [value for _, value in self._found.values()], {}
            self._wanted_x = max(x for x, _ in latest.values()) + 1  # which no rank has sent yet


class Curve:
    def __init__(self, key: str) -> None:
        self.key = key
        self.rank = -1  # whose line is drawn
        self.count = 0
        self.step = 0
        self.restarts = False
        self.flag: Flag | None = None
        self.latest: dict[int, tuple[float, float]] = {}  # by rank: x and value
        self.clock: deque[tuple[float, float]] = deque(maxlen=20)  # recent times, and the line's x then
        self._end = (-math.inf, -math.inf)  # the furthest x of any rank, and its step
        self._shifts: dict[int, float] = {0: 0}  # by leg, what is added to x
        self._sample = _Sample()
        self._width = 1
        self._buckets = np.empty((9, 0))
        self._pending: list[tuple[int, np.ndarray]] = []
        self._pending_size = 0

    def add(self, rank: int, series: np.ndarray, times: tuple[float, float], leg: int = 0) -> None:
        if leg:
            series = np.vstack([series[0] + self._shift(leg, series), series[1:]])
        x, step, value = series[:, -1].tolist()
        self._end = max(self._end, (x, step))
        self.latest[rank] = (x, value)
        self._sample.add(rank, series, self.latest)
        if self.rank < 0 or rank < self.rank:
            self.rank, self.count = rank, 0
            self.clock.clear()
            _forget_line(self._buckets, slice(None))
        if rank == self.rank:
            self.count += series.shape[1]
            self.step, self.restarts = int(step), x != step
            self.clock.extend(((times[0], float(series[0, 0])), (times[1], x)))
        finite = np.isfinite(series[2])
        if not finite.all():
            self._note_not_finite(rank, series[:, ~finite])
            series = series[:, finite]
        self._pending.append((rank, series))
        self._pending_size += series.shape[1] + 20  # small arrays weigh more than their numbers
        if self._pending_size > _PENDING_LIMIT:
            self._fold()

    def rate(self) -> float | None:
        if not self.clock:
            return None
        (then, x_then), (now, x_now) = self.clock[0], self.clock[-1]
        return (x_now - x_then) / (now - then) if now > then and x_now > x_then else None

    def view(self, buckets: int) -> CurveView:
        origin, points = self._points(buckets)
        return CurveView(
            key=plain(self.key, 80),
            rank=self.rank,
            ranks=len(self.latest),
            step=self.step,
            latest=format_number(self.latest[self.rank][1]),
            spread=self._spread(),
            flag=self.flag,
            origin=origin,
            points=base64.b64encode(points.astype("<f4").tobytes()).decode("ascii"),
        )

    def _shift(self, leg: int, series: np.ndarray) -> float:
        """Ranks may have ended the last leg at different steps, so all go on from the furthest."""
        if leg not in self._shifts:
            axis, (x, step) = Axis(), self._end
            if self.latest:
                axis.step, axis.offset = step, x - step
            self._shifts[leg] = float(axis.place(series[1, :1])[0] - series[0, 0])
            self.clock.clear()
        return self._shifts[leg]

    def _spread(self) -> str:
        level = len({x for x, _ in self.latest.values()}) == 1
        values = np.array([value for _, value in self.latest.values()] if level else self._sample.values)
        if len(values) < max(2, len(self.latest)):
            return ""
        with np.errstate(all="ignore"):
            text = f"{format_number(values.mean())} ± {format_number(values.std(), 2)}"
        return text if level else f"{text} at step {self._sample.step}"

    def _note_not_finite(self, rank: int, bad: np.ndarray) -> None:
        x, step, value = bad[:, 0].tolist()
        first = Flag(value=format_number(value), step=int(step), x=int(x), rank=rank, count=0)
        count = bad.shape[1]
        if self.flag is not None:
            count += self.flag["count"]
            first = min(first, self.flag, key=lambda flag: (flag["x"], flag["rank"]))
        self.flag = {**first, "count": count}

    def _fold(self) -> None:
        pending, self._pending, self._pending_size = self._pending, [], 0
        sizes = [series.shape[1] for _, series in pending]
        if not sum(sizes):
            return
        x, _, value = np.concatenate([series for _, series in pending], axis=1)
        value = np.clip(value, -_FLOAT32_MAX, _FLOAT32_MAX)
        fresh = np.stack([x, value, value, x, value, x, value, value, np.ones_like(x)])
        _forget_line(fresh, np.repeat([rank != self.rank for rank, _ in pending], sizes))
        buckets = np.concatenate([self._buckets, fresh], axis=1)
        while np.ptp(buckets[X]) >= KEPT_BUCKETS * self._width:
            self._width *= 2
        self._buckets = _merge(buckets, self._width)

    def _points(self, limit: int) -> tuple[int, np.ndarray]:
        self._fold()
        buckets = self._buckets
        if not buckets.size:
            return 0, np.empty((0, 7))
        if buckets.shape[1] > limit:
            slots = np.ptp(buckets[X] // self._width) + 1
            buckets = _merge(buckets, self._width * math.ceil(slots / (limit - 1)))
        origin = buckets[X, 0]
        lined = buckets[COUNT] > 0
        low = np.where(lined, buckets[[X_AT_MIN, MIN]], [buckets[X], np.full(len(lined), np.nan)])
        high = np.where(lined, buckets[[X_AT_MAX, MAX]], low)
        rises = low[0] <= high[0]
        mean = buckets[SUM] / np.where(lined, buckets[COUNT], np.nan)
        points = np.vstack(
            [np.where(rises, low, high), np.where(rises, high, low), mean, buckets[[LOW, HIGH]]]
        )
        points[[0, 2]] -= origin
        return int(origin), points.T
