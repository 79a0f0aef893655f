"""Puts all metrics of one rank along one x axis, also when the step starts again or goes back."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

_COUNTERS = ("iter", "epoch")

# The rows of a series, which is an array with one column for each logged value of one metric. OWN_X is the
# value's x on the metric's own `Axis`, and RUN_X its x on the run's `Timeline`.
OWN_X, STEP, VALUE, RUN_X = range(4)
_TRAINING_LOSS = re.compile(r"(train(ing)?[_/])?loss(_step)?")


def training_losses(counts: Mapping[str, int]) -> list[str]:
    """`counts` has each metric's number of values. A loss with only one may be a trainer's final average."""
    return [key for key, count in counts.items() if count > 1 and _TRAINING_LOSS.fullmatch(key)]


def leading_metric(counts: Mapping[str, int]) -> str:
    """That is a training loss if there is one, because validation may log more often, with its own steps."""
    return max(training_losses(counts) or counts, key=counts.__getitem__)


def is_counter(key: str) -> bool:
    return key.rpartition("/")[2] in _COUNTERS


def offset_after_restore(first_step: float, last_x: float, last_step: float) -> float:
    """What to add to the steps after a restore, so that they are drawn after the last point before it."""
    if first_step < last_step:  # the steps that are repeated make a new pass
        return last_x + 1 - first_step
    return last_x - last_step


@dataclass
class CallPosition:
    """Where a call of `log` belongs in the run."""

    pass_number: int
    shift: int
    step: float
    keys: tuple[str, ...] = ()
    repeat: int = 0  # how many earlier rows of this pass have the same step

    @property
    def x(self) -> float:
        return self.step + self.shift


class Timeline:
    """Takes a rank's calls in order. When one metric's step goes back, a new pass begins for all metrics."""

    def __init__(self) -> None:
        self._last = CallPosition(0, 0, -math.inf)
        self._by_key: dict[str, CallPosition] = {}  # each metric's latest call
        # By their metrics, the calls of this pass that are still the latest call of each of those metrics.
        # The next such call with a greater step only has to update the position.
        self._current: dict[tuple[str, ...], CallPosition] = {}
        self._pass_shift = 0
        self._pass_start = -math.inf  # the x at which the present pass begins
        self._furthest_replaced = -math.inf  # the greatest x of the positions that have left `_current`

    def place(self, step: int, keys: tuple[str, ...]) -> CallPosition:
        """The result is valid only until the next call, which may change it in place."""
        position = self._current.get(keys)
        if position is None or step <= position.step:
            return self._place_anew(step, keys)
        position.step = step
        position.repeat = 0
        self._last = position
        return position

    def go_back_before(self, step: int) -> None:
        for position in self._by_key.values() if step else ():
            position.step = min(position.step, step - 1)

    def _place_anew(self, step: int, keys: tuple[str, ...]) -> CallPosition:
        last = self._last
        previous = {key: self._by_key[key] for key in keys if key in self._by_key}
        in_this_pass = [each for each in previous.values() if each.pass_number == last.pass_number]
        drawn = [each for key, each in previous.items() if not is_counter(key)]
        shift = self._shift_for(step, drawn[0] if drawn else None)

        goes_back = any(step < each.step for each in in_this_pass)
        same_step = [each for each in in_this_pass if each.step == step]
        returns_to_own_step = bool(same_step) and step < last.step
        would_overlap = any(shift != each.shift and step + shift <= each.x for each in drawn)
        if goes_back or returns_to_own_step or would_overlap:
            self._pass_start = self._furthest_x() + 1
            self._furthest_replaced = self._pass_start
            self._pass_shift = int(self._pass_start) - step
            position = CallPosition(last.pass_number + 1, self._pass_shift, step, keys)
            self._current.clear()
        else:
            repeat = max((each.repeat + 1 for each in same_step), default=0)
            position = CallPosition(last.pass_number, shift, step, keys, repeat)

        for each in previous.values():
            self._current.pop(each.keys, None)
            self._furthest_replaced = max(self._furthest_replaced, each.x)
        self._last = position
        self._current[keys] = position
        for key in keys:
            self._by_key[key] = position
        return position

    def _furthest_x(self) -> float:
        return max([self._furthest_replaced, *(each.x for each in self._current.values())])

    def _shift_for(self, step: int, previous: CallPosition | None) -> int:
        """Return the shift for a metric whose latest call was at `previous`.

        A metric whose steps count on through all passes retains its shift. Any other takes the pass's.
        """
        if previous is None:
            return self._pass_shift
        if previous.pass_number == self._last.pass_number:
            return previous.shift
        if step <= previous.step or step + previous.shift < self._pass_start:
            return self._pass_shift
        # It could be either kind, so take the shift that puts it nearer to the run's latest point.
        furthest = self._furthest_x()
        return min(self._pass_shift, previous.shift, key=lambda shift: abs(step + shift - furthest))
