"""One metric of all ranks, downsampled to fit in bounded memory without losing a spike.

A chart has a line, which is the lowest rank's values, inside a band from the least to the greatest value
of any rank.

A pass begins whenever the step goes back, as in each epoch. Passes are drawn end to end, so each value has
an x as well as a step. There are two kinds of x:

- The x on the metric's own `Axis` is the same on all ranks, whatever else they log. It lines the ranks up.
- The x on the run's `Timeline` is shared by all metrics. It is where a value is drawn.
"""

from __future__ import annotations

import base64
import math
from array import array
from collections import deque

import numpy as np

from ezpz_nb.history.storage.not_finite import NotFinite
from ezpz_nb.history.storage.timeline import OWN_X, RUN_X, STEP, VALUE, offset_after_restore
from ezpz_nb.protocol.metrics import POINT_COLUMNS, CurveView, Flag
from ezpz_nb.views.text import format_number, plain

_MAX_BUCKETS = 1024
_PENDING_LIMIT = 20_000  # values
_ARRAY_OVERHEAD = 20  # the memory that an array takes besides its numbers, counted in values
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# The rows of an array of buckets, which has one column for each bucket. A bucket sums up the values in a
# range of the metric's own x, and buckets can be merged in any order, so ranks need not be in step.
# LOW and HIGH are the band. The later rows are about the line alone: its minimum and maximum, each with
# its own x, its step and the shift from its own x to the run's, and then its sum and count.
X, LOW, HIGH, X_AT_MIN, MIN, SHIFT_AT_MIN, STEP_AT_MIN = range(7)
X_AT_MAX, MAX, SHIFT_AT_MAX, STEP_AT_MAX, SUM, COUNT = range(7, 13)
_AT_MIN = slice(X_AT_MIN, STEP_AT_MIN + 1)
_AT_MAX = slice(X_AT_MAX, STEP_AT_MAX + 1)


class Axis:
    """Turns one rank's steps for one metric into an x that goes on rising when the steps start again."""

    def __init__(self) -> None:
        self._last_step = -np.inf
        self._offset = 0.0  # x less the step, in the present pass
        self._step_has_changed = False

    def go_back_before(self, step: int) -> None:
        if step:  # step 0 may well begin a new pass
            self._last_step = min(self._last_step, step - 1)

    def place(self, steps: np.ndarray) -> np.ndarray:
        previous_steps = np.concatenate(([self._last_step], steps[:-1]))
        drops = previous_steps - steps
        begins_pass = drops > 0
        if not self._step_has_changed:
            # A metric that has only ever had one step is taken to be logged once in each pass.
            has_changed = np.logical_or.accumulate((drops != 0) & np.isfinite(drops))
            begins_pass |= (drops == 0) & ~has_changed
            self._step_has_changed = bool(has_changed[-1])
        offsets = self._offset + np.cumsum(np.where(begins_pass, drops + 1, 0))
        self._last_step = steps[-1]
        self._offset = offsets[-1]
        return steps + offsets


class _PassAligner:
    """Gives all ranks the same x for the same pass and step.

    Ranks may end a pass or a segment at different steps, so their own axes drift apart. Here the first rank
    to begin a pass decides where it begins for all.
    """

    def __init__(self) -> None:
        self._furthest = (-math.inf, -math.inf)  # the greatest x of any rank, and its step
        # By segment, each pass's offset from step to x, and its first x. The latter ends with infinity.
        self._segments: dict[int, tuple[array[float], array[float]]] = {}
        # By rank: its segment, its pass in that segment, and that pass's offset on the rank's own axis.
        self._ranks: dict[int, tuple[int, int, float]] = {}

    def align(self, rank: int, segment: int, rank_x: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the shared x for values that are at `rank_x` on the rank's own `Axis`."""
        furthest_x, furthest_step = self._furthest
        if segment not in self._segments:
            first_offset = 0.0
            if furthest_x > -math.inf:
                first_offset = offset_after_restore(steps[0], furthest_x, furthest_step)
            self._segments[segment] = array("d", [first_offset]), array("d", [-math.inf, math.inf])
        offsets, starts = self._segments[segment]
        last_segment, pass_number, rank_offset = self._ranks.get(rank, (segment, 0, 0.0))
        if last_segment != segment:
            pass_number = 0
            rank_offset = 0.0

        # Either way, x is clipped to its pass, so that a rank's extra steps stay out of the next pass.
        stays_in_pass = rank_x[-1] - steps[-1] == rank_offset
        if stays_in_pass:
            x = steps + offsets[pass_number]
            if len(offsets) > 1:
                x = np.clip(x, starts[pass_number], starts[pass_number + 1] - 1)
        else:
            rank_offsets = rank_x - steps
            begins_pass = np.diff(rank_offsets, prepend=rank_offset) != 0
            passes_on = np.cumsum(begins_pass)  # for each value, how many passes after `pass_number`
            is_first_to_begin = begins_pass & (pass_number + passes_on >= len(offsets))
            for index in np.flatnonzero(is_first_to_begin).tolist():
                end_of_last_pass = max(furthest_x, starts[-2])
                if index > 0:
                    end_of_last_pass = max(end_of_last_pass, steps[index - 1] + offsets[-1])
                starts.insert(-1, end_of_last_pass + 1)
                offsets.append(end_of_last_pass + 1 - steps[index])
            last_pass = pass_number + int(passes_on[-1])
            bounds = np.array(starts[pass_number : last_pass + 2])
            x = steps + np.array(offsets[pass_number : last_pass + 1])[passes_on]
            x = np.clip(x, bounds[passes_on], bounds[passes_on + 1] - 1)
            pass_number = last_pass
            rank_offset = float(rank_offsets[-1])
        self._ranks[rank] = (segment, pass_number, rank_offset)
        self._furthest = max(self._furthest, (float(x[-1]), float(steps[-1])))
        return x


def _merge(buckets: np.ndarray, width: float) -> np.ndarray:
    """Merge the buckets whose x lies in the same interval of `width`."""
    buckets = buckets[:, np.argsort(buckets[X], kind="stable")]
    count = buckets.shape[1]
    intervals = buckets[X] // width
    starts_group = np.concatenate(([True], intervals[1:] != intervals[:-1]))
    starts = np.flatnonzero(starts_group)
    group = np.cumsum(starts_group) - 1
    merged = buckets[:, starts]
    merged[LOW] = np.minimum.reduceat(buckets[LOW], starts)
    merged[HIGH] = np.maximum.reduceat(buckets[HIGH], starts)
    # The rows about each extreme come from the group's first bucket that has that extreme.
    for pick, value_row, rows in ((np.minimum, MIN, _AT_MIN), (np.maximum, MAX, _AT_MAX)):
        is_extreme = buckets[value_row] == pick.reduceat(buckets[value_row], starts)[group]
        first = np.minimum.reduceat(np.where(is_extreme, np.arange(count), count), starts)
        merged[rows] = buckets[rows, first]
    merged[SUM:] = np.add.reduceat(buckets[SUM:], starts, axis=1)
    return merged


def _forget_line(buckets: np.ndarray, where: np.ndarray | slice) -> None:
    """Make these buckets count for the band alone."""
    buckets[MIN, where] = np.inf
    buckets[MAX, where] = -np.inf
    buckets[SUM:, where] = 0


class _Sample:
    """Every rank's value at one recent step, although the ranks' rows arrive at different times."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self.step = 0
        self._wanted_x = -math.inf
        self._found: dict[int, tuple[float, float]] = {}  # by rank: its step and value at `_wanted_x`

    def add(self, rank: int, series: np.ndarray, latest: dict[int, tuple[float, float]]) -> None:
        if rank in self._found or series[OWN_X, -1] < self._wanted_x:
            return
        index = np.searchsorted(series[OWN_X], self._wanted_x)
        self._found[rank] = (float(series[STEP, index]), float(series[VALUE, index]))
        if len(self._found) == len(latest):
            lowest_rank_step, _ = self._found[min(self._found)]
            self.step = int(lowest_rank_step)
            self.values = [value for _, value in self._found.values()]
            self._found = {}
            self._wanted_x = max(x for x, _ in latest.values()) + 1  # an x that no rank has sent yet


class Curve:
    """The line and the band of one metric."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.rank = -1  # whose line is drawn
        self.count = 0  # of the line's values
        self.step = 0  # the line's latest
        self.x = -math.inf  # where that step is drawn
        self.restarts = False  # whether that differs from the step
        self.latest: dict[int, tuple[float, float]] = {}  # by rank: own x and value
        self.recent_progress: deque[tuple[float, float]] = deque(maxlen=20)  # times, and the line's x then
        self._segment = 0
        self._not_finite = NotFinite()
        self._aligner = _PassAligner()
        self._sample = _Sample()
        self._width = 1  # of a bucket
        self._buckets = np.empty((COUNT + 1, 0))
        self._pending: list[tuple[int, np.ndarray]] = []  # ranks and series that are in no bucket yet
        self._pending_size = 0

    def add(self, rank: int, series: np.ndarray, times: tuple[float, float], segment: int = 0) -> None:
        """Add one rank's next values. `times` are when the first and the last of them were logged."""
        series = series.copy()
        series[OWN_X] = self._aligner.align(rank, segment, series[OWN_X], series[STEP])
        x, step, value, _ = series[:, -1].tolist()
        self.latest[rank] = (x, value)
        self._sample.add(rank, series, self.latest)
        if self.rank < 0 or rank < self.rank:  # the line is now this rank's
            self.rank = rank
            self.count = 0
            self.x = -math.inf
            self.recent_progress.clear()
            _forget_line(self._buckets, slice(None))
        if rank == self.rank:
            if segment != self._segment:
                self._segment = segment
                self.recent_progress.clear()
            series[RUN_X] = np.maximum.accumulate(np.maximum(series[RUN_X], self.x))  # never to the left
            self.count += series.shape[1]
            self.step = int(step)
            self.x = float(series[RUN_X, -1])
            self.restarts = self.x != step
            first_time, last_time = times
            self.recent_progress.append((first_time, float(series[RUN_X, 0])))
            self.recent_progress.append((last_time, self.x))
        finite = np.isfinite(series[VALUE])
        if not finite.all():
            self._not_finite.add(rank, series[:, ~finite])
            series = series[:, finite]
        self._pending.append((rank, series))
        self._pending_size += series.shape[1] + _ARRAY_OVERHEAD
        if self._pending_size > _PENDING_LIMIT:
            self._bucket_pending()

    @property
    def flag(self) -> Flag | None:
        return self._not_finite.flag()

    def ranks_before_flag(self) -> list[int]:
        """The ranks whose rows have not reached the flag's step, and which it therefore cannot name yet."""
        flag_x, _ = self._not_finite.first_position
        return [rank for rank, (x, _) in self.latest.items() if x < flag_x]

    def rate(self) -> float | None:
        """Recent steps a second."""
        if not self.recent_progress:
            return None
        then, x_then = self.recent_progress[0]
        now, x_now = self.recent_progress[-1]
        if now <= then or x_now <= x_then:
            return None
        return (x_now - x_then) / (now - then)

    def view(self, buckets: int, run_step: int | None = None) -> CurveView:
        origin, points, shifts = self._points(buckets)
        if len(shifts) > max(4, buckets // 8):  # many passes: halve the points to make room for the shifts
            origin, points, shifts = self._points(max(2, buckets // 2))
        _, latest_value = self.latest[self.rank]
        return CurveView(
            key=plain(self.key, 80),
            rank=self.rank,
            ranks=len(self.latest),
            step=self.step,
            count=self.count,
            shifts=shifts,
            latest=format_number(latest_value),
            spread=self._spread(run_step),
            flag=self.flag,
            origin=origin,
            points=base64.b64encode(points.astype("<f4").tobytes()).decode("ascii"),
        )

    def _spread(self, run_step: int | None) -> str:
        """Return `0.5 ± 0.01` over all ranks, and the step too if it is not the run's latest."""
        ranks_in_step = len({x for x, _ in self.latest.values()}) == 1
        if ranks_in_step:
            step = self.step
            values = np.array([value for _, value in self.latest.values()])
        else:
            step = self._sample.step
            values = np.array(self._sample.values)
        if len(values) < max(2, len(self.latest)):
            return ""
        with np.errstate(all="ignore"):
            text = f"{format_number(values.mean())} ± {format_number(values.std(), 2)}"
        if ranks_in_step and run_step in (None, step):
            return text
        return f"{text} at step {step}"

    def _bucket_pending(self) -> None:
        pending = self._pending
        self._pending = []
        self._pending_size = 0
        sizes = [series.shape[1] for _, series in pending]
        if not sum(sizes):
            return
        x, step, value, run_x = np.concatenate([series for _, series in pending], axis=1)
        value = np.clip(value, -_FLOAT32_MAX, _FLOAT32_MAX)
        # Each value begins as a bucket of its own, of which it is both the minimum and the maximum.
        extreme = (x, value, run_x - x, step)
        fresh = np.stack([x, value, value, *extreme, *extreme, value, np.ones_like(x)])
        from_other_rank = np.repeat([rank != self.rank for rank, _ in pending], sizes)
        _forget_line(fresh, from_other_rank)
        buckets = np.concatenate([self._buckets, fresh], axis=1)
        while np.ptp(buckets[X]) >= _MAX_BUCKETS * self._width:
            self._width *= 2
        self._buckets = _merge(buckets, self._width)

    def _points(self, limit: int) -> tuple[int, np.ndarray, list[list[int]]]:
        """Return a `CurveView`'s origin, at most `limit` points, and its shifts."""
        self._bucket_pending()
        buckets = self._buckets
        if not buckets.size:
            return 0, np.empty((0, len(POINT_COLUMNS))), []
        if buckets.shape[1] > limit:
            intervals = np.ptp(buckets[X] // self._width) + 1
            buckets = _merge(buckets, self._width * math.ceil(intervals / (limit - 1)))
        has_line = buckets[COUNT] > 0
        starts = _drawn_starts(buckets, has_line)
        lowest = _drawn_extremes(buckets[_AT_MIN], has_line, starts)
        highest = _drawn_extremes(buckets[_AT_MAX], has_line, starts)
        lowest_comes_first = lowest[0] <= highest[0]
        x1, y1, step1 = np.where(lowest_comes_first, lowest, highest)
        x2, y2, step2 = np.where(lowest_comes_first, highest, lowest)

        origin = min(starts[0], x1[0])
        mean = buckets[SUM] / np.where(has_line, buckets[COUNT], np.nan)
        points = np.stack([x1 - origin, y1, x2 - origin, y2, mean, buckets[LOW], buckets[HIGH]], axis=1)

        line_x = np.stack([x1, x2], axis=1)[has_line].ravel()
        line_shift = line_x - np.stack([step1, step2], axis=1)[has_line].ravel()
        shift_changes = np.diff(line_shift, prepend=0) != 0
        shifts = np.stack([line_x, line_shift], axis=1)[shift_changes]
        return int(origin), points, shifts.astype(np.int64).tolist()


def _drawn_starts(buckets: np.ndarray, has_line: np.ndarray) -> np.ndarray:
    """Where each bucket begins on the run's axis. One without the line is shifted like its neighbours."""
    if not has_line.any():
        return buckets[X]
    shifts = np.interp(buckets[X], buckets[X_AT_MIN, has_line], buckets[SHIFT_AT_MIN, has_line])
    return buckets[X] + np.rint(shifts)


def _drawn_extremes(extremes: np.ndarray, has_line: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return three rows: the x in the run, the value and the step. A bucket without the line has NaN."""
    own_x, value, shift, step = extremes
    return np.stack([np.where(has_line, own_x + shift, starts), np.where(has_line, value, np.nan), step])
