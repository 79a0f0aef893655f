"""One metric of all ranks in bounded memory, with every spike kept."""

from __future__ import annotations

import base64
import math
from array import array
from collections import deque

import numpy as np

from ezpz_nb.history.storage.not_finite import NotFinite
from ezpz_nb.protocol.metrics import CurveView, Flag
from ezpz_nb.views.text import format_number, plain

KEPT_BUCKETS = 1024
_PENDING_LIMIT = 20_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# A bucket stands for a stretch of x. The band covers all ranks, and the rest is the line's rank alone.
# Buckets merge in any order, so ranks need not be in step.
# Here x is on the metric's own `Axis`, which is alike on all ranks whatever else they log. Each extreme
# of the line also has its step, and the shift that takes it to the run's axis, where it is drawn.
X, LOW, HIGH, X_AT_MIN, MIN, SHIFT_AT_MIN, STEP_AT_MIN = range(7)
X_AT_MAX, MAX, SHIFT_AT_MAX, STEP_AT_MAX, SUM, COUNT = range(7, 13)


class Axis:
    """Keeps one metric's values apart. When steps start again, as in each epoch, x goes on."""

    def __init__(self) -> None:
        self.step = -np.inf
        self.offset = 0.0
        self.moved = False

    def place(self, steps: np.ndarray) -> np.ndarray:
        falls = np.concatenate(([self.step], steps[:-1])) - steps
        again = falls > 0
        if not self.moved:  # a metric that is always at one step is logged once a pass
            moved = np.logical_or.accumulate((falls != 0) & np.isfinite(falls))
            again, self.moved = again | ((falls == 0) & ~moved), bool(moved[-1])
        offsets = self.offset + np.cumsum(np.where(again, falls + 1, 0))
        self.step, self.offset = steps[-1], offsets[-1]
        return steps + offsets


class _Passes:
    """Ranks may end a pass or a leg at different steps, so all begin the next where the first one does."""

    def __init__(self) -> None:
        self._end = (-math.inf, -math.inf)  # the furthest x of any rank, and its step
        self._legs: dict[int, tuple[array[float], array[float]]] = {}  # each pass's offset, and its first x
        self._ranks: dict[int, tuple[int, int, float]] = {}  # each one's leg, pass and own offset

    def align(self, rank: int, leg: int, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
        far, far_step = self._end
        if leg not in self._legs:
            first = 0 if far == -math.inf else far + 1 - steps[0] if steps[0] < far_step else far - far_step
            self._legs[leg] = array("d", [first]), array("d", [-math.inf, math.inf])
        (offsets, starts), (its_leg, lap, offset) = self._legs[leg], self._ranks.get(rank, (leg, 0, 0.0))
        if its_leg != leg:
            lap, offset = 0, 0.0
        # What a rank has beyond the ends of a pass is gathered there, and so stays out of the next.
        if x[-1] - steps[-1] == offset:
            x = steps + offsets[lap]
            if len(offsets) > 1:
                x = np.clip(x, starts[lap], starts[lap + 1] - 1)
        else:
            own = x - steps
            begins = np.diff(own, prepend=offset) != 0
            laps = np.cumsum(begins)
            for at in np.flatnonzero(begins & (lap + laps >= len(offsets))).tolist():
                start = max(far, starts[-2], steps[at - 1] + offsets[-1] if at else far) + 1
                starts.insert(-1, start)
                offsets.append(start - steps[at])
            bounds = np.array(starts[lap : lap + laps[-1] + 2])
            x = steps + np.array(offsets[lap : lap + laps[-1] + 1])[laps]
            x = np.clip(x, bounds[laps], bounds[laps + 1] - 1)
            lap, offset = lap + int(laps[-1]), float(own[-1])
        self._ranks[rank] = (leg, lap, offset)
        self._end = max(self._end, (float(x[-1]), float(steps[-1])))
        return x


def _merge(buckets: np.ndarray, width: float) -> np.ndarray:
    buckets = buckets[:, np.argsort(buckets[X], kind="stable")]
    slots = buckets[X] // width
    is_start = np.concatenate(([True], slots[1:] != slots[:-1]))
    starts, group = np.flatnonzero(is_start), np.cumsum(is_start) - 1
    merged = buckets[:, starts]
    merged[LOW] = np.minimum.reduceat(buckets[LOW], starts)
    merged[HIGH] = np.maximum.reduceat(buckets[HIGH], starts)
    for pick, value, place in ((np.minimum, MIN, X_AT_MIN), (np.maximum, MAX, X_AT_MAX)):
        is_extreme = buckets[value] == pick.reduceat(buckets[value], starts)[group]
        first = np.minimum.reduceat(np.where(is_extreme, np.arange(len(group)), len(group)), starts)
        merged[place : place + 4] = buckets[place : place + 4, first]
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
        self._found[rank] = series[1:3, np.searchsorted(series[0], self._wanted_x)].tolist()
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
        self.x = -math.inf  # where that step is drawn
        self.restarts = False
        self.latest: dict[int, tuple[float, float]] = {}  # by rank: x and value
        self.clock: deque[tuple[float, float]] = deque(maxlen=20)  # recent times, and the line's x then
        self._leg = 0
        self._not_finite = NotFinite()
        self._passes = _Passes()
        self._sample = _Sample()
        self._width = 1
        self._buckets = np.empty((COUNT + 1, 0))
        self._pending: list[tuple[int, np.ndarray]] = []
        self._pending_size = 0

    def add(self, rank: int, series: np.ndarray, times: tuple[float, float], leg: int = 0) -> None:
        """`series` has four rows: x on the metric's own `Axis`, step, value, and x in the run."""
        series = series.copy()
        series[0] = self._passes.align(rank, leg, series[0], series[1])
        x, step, value, _ = series[:, -1].tolist()
        self.latest[rank] = (x, value)
        self._sample.add(rank, series, self.latest)
        if self.rank < 0 or rank < self.rank:
            self.rank, self.count, self.x = rank, 0, -math.inf
            self.clock.clear()
            _forget_line(self._buckets, slice(None))
        if rank == self.rank:
            if leg != self._leg:
                self._leg = leg
                self.clock.clear()
            series[3] = np.maximum.accumulate(np.maximum(series[3], self.x))  # a line never turns back
            self.count += series.shape[1]
            self.step, self.x = int(step), float(series[3, -1])
            self.restarts = self.x != step
            self.clock.extend(((times[0], float(series[3, 0])), (times[1], self.x)))
        finite = np.isfinite(series[2])
        if not finite.all():
            self._not_finite.add(rank, series[:, ~finite])
            series = series[:, finite]
        self._pending.append((rank, series))
        self._pending_size += series.shape[1] + 20  # small arrays weigh more than their numbers
        if self._pending_size > _PENDING_LIMIT:
            self._fold()

    @property
    def flag(self) -> Flag | None:
        return self._not_finite.flag()

    def ranks_before_flag(self) -> list[int]:
        """Those whose rows have not come as far as the flag's step, so that it may lack them."""
        return [rank for rank, (x, _) in self.latest.items() if x < self._not_finite.at[0]]

    def rate(self) -> float | None:
        if not self.clock:
            return None
        (then, x_then), (now, x_now) = self.clock[0], self.clock[-1]
        return (x_now - x_then) / (now - then) if now > then and x_now > x_then else None

    def view(self, buckets: int, run_step: int | None = None) -> CurveView:
        origin, points, shifts = self._points(buckets)
        if len(shifts) > max(4, buckets // 8):  # they take as much room as the points
            origin, points, shifts = self._points(max(2, buckets // 2))
        return CurveView(
            key=plain(self.key, 80),
            rank=self.rank,
            ranks=len(self.latest),
            step=self.step,
            count=self.count,
            shifts=shifts,
            latest=format_number(self.latest[self.rank][1]),
            spread=self._spread(run_step),
            flag=self.flag,
            origin=origin,
            points=base64.b64encode(points.astype("<f4").tobytes()).decode("ascii"),
        )

    def _spread(self, run_step: int | None) -> str:
        level = len({x for x, _ in self.latest.values()}) == 1
        values = np.array([value for _, value in self.latest.values()] if level else self._sample.values)
        if len(values) < max(2, len(self.latest)):
            return ""
        with np.errstate(all="ignore"):
            text = f"{format_number(values.mean())} ± {format_number(values.std(), 2)}"
        if level and run_step in (None, self.step):
            return text
        return f"{text} at step {self.step if level else self._sample.step}"

    def _fold(self) -> None:
        pending, self._pending, self._pending_size = self._pending, [], 0
        sizes = [series.shape[1] for _, series in pending]
        if not sum(sizes):
            return
        x, step, value, drawn = np.concatenate([series for _, series in pending], axis=1)
        value = np.clip(value, -_FLOAT32_MAX, _FLOAT32_MAX)
        fresh = np.stack([x, value, value, *(x, value, drawn - x, step) * 2, value, np.ones_like(x)])
        _forget_line(fresh, np.repeat([rank != self.rank for rank, _ in pending], sizes))
        buckets = np.concatenate([self._buckets, fresh], axis=1)
        while np.ptp(buckets[X]) >= KEPT_BUCKETS * self._width:
            self._width *= 2
        self._buckets = _merge(buckets, self._width)

    def _points(self, limit: int) -> tuple[int, np.ndarray, list[list[int]]]:
        self._fold()
        buckets = self._buckets
        if not buckets.size:
            return 0, np.empty((0, 7)), []
        if buckets.shape[1] > limit:
            slots = np.ptp(buckets[X] // self._width) + 1
            buckets = _merge(buckets, self._width * math.ceil(slots / (limit - 1)))
        lined = buckets[COUNT] > 0
        # Where only other ranks have values, the band moves as the line does beside it.
        beside = buckets[[X_AT_MIN, SHIFT_AT_MIN]][:, lined] if lined.any() else np.zeros((2, 1))
        starts = buckets[X] + np.rint(np.interp(buckets[X], beside[0], beside[1]))
        blank = np.stack([starts, np.full(len(lined), np.nan), *np.zeros((2, len(lined)))])
        low = np.where(lined, buckets[X_AT_MIN : X_AT_MIN + 4], blank)
        high = np.where(lined, buckets[X_AT_MAX : X_AT_MAX + 4], blank)
        low[0], high[0] = low[0] + low[2], high[0] + high[2]
        rises = low[0] <= high[0]
        first, second = np.where(rises, low, high), np.where(rises, high, low)
        origin = min(starts[0], first[0, 0])
        mean = buckets[SUM] / np.where(lined, buckets[COUNT], np.nan)
        points = np.vstack([first[:2], second[:2], mean, buckets[[LOW, HIGH]]])
        points[[0, 2]] -= origin
        x, step = np.stack([first, second], axis=2)[[0, 3]][:, lined].reshape(2, -1)
        shifts = np.stack([x, x - step], axis=1)[np.diff(x - step, prepend=0) != 0]
        return int(origin), points.T, shifts.astype(np.int64).tolist()
