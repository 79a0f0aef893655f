"""Puts all metrics of one rank along one axis, also when the step starts again or goes back."""

from __future__ import annotations

import math
from dataclasses import dataclass

_COUNTERS = ("iter", "epoch")


def is_counter(key: str) -> bool:
    return key.rpartition("/")[2] in _COUNTERS


@dataclass
class Place:
    """Where a call of `log` belongs. It is drawn at `step + shift`."""

    lap: int  # how many passes came before
    shift: int
    step: float
    keys: tuple[str, ...] = ()
    repeat: int = 0  # how many rows of this pass have the same step


class Timeline:
    """Takes a rank's calls in order. A pass begins when a metric goes back; the others then join it."""

    def __init__(self) -> None:
        self._last = Place(0, 0, -math.inf)
        self._by_key: dict[str, Place] = {}
        self._steady: dict[tuple[str, ...], Place] = {}  # this pass's calls that no other has overtaken
        self._shift = 0  # of the present pass
        self._start = -math.inf  # where that begins on the axis
        self._reached = -math.inf  # the furthest of the places that have been replaced

    def place(self, step: int, keys: tuple[str, ...]) -> Place:
        """The result holds only until the next call."""
        place = self._steady.get(keys)
        if place is None or step <= place.step:
            return self._turn(step, keys)
        place.step, place.repeat, self._last = step, 0, place
        return place

    def _turn(self, step: int, keys: tuple[str, ...]) -> Place:
        last = self._last
        known = {key: self._by_key[key] for key in keys if key in self._by_key}
        here = [place for place in known.values() if place.lap == last.lap]
        drawn = [place for key, place in known.items() if not is_counter(key)]
        shift = self._shift_for(step, drawn[0] if drawn else None)
        goes_back = any(step < place.step or step == place.step < last.step for place in here)
        if goes_back or any(step + shift <= each.step + each.shift and shift != each.shift for each in drawn):
            self._start = self._reached = self._end() + 1
            self._shift = int(self._start) - step
            new = Place(last.lap + 1, self._shift, step, keys)
            self._steady.clear()
        else:
            repeat = max((place.repeat + 1 for place in here if place.step == step), default=0)
            new = Place(last.lap, shift, step, keys, repeat)
        for place in known.values():
            self._steady.pop(place.keys, None)
            self._reached = max(self._reached, place.step + place.shift)
        self._last = self._steady[keys] = new
        for key in keys:
            self._by_key[key] = new
        return new

    def _end(self) -> float:
        return max([self._reached, *(place.step + place.shift for place in self._steady.values())])

    def _shift_for(self, step: int, own: Place | None) -> int:
        """A metric whose steps count through all passes stays as it is. Any other moves with the pass."""
        if own is not None and own.lap == self._last.lap:
            return own.shift
        if own is None or step <= own.step or step + own.shift < self._start:
            return self._shift
        end = self._end()
        return min(self._shift, own.shift, key=lambda shift: abs(step + shift - end))
