"""Follows where a metric was first NaN or infinite, while the ranks' rows arrive in any order."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ezpz_nb.protocol.metrics import Flag
from ezpz_nb.views.text import format_number, name_ranks_briefly, name_values

if TYPE_CHECKING:
    import numpy as np


class NotFinite:
    def __init__(self) -> None:
        self.at = (math.inf, math.inf)  # the first one's x on the metric's own axis, and its step
        self._count = 0
        self._first: dict[int, tuple[float, float]] = {}  # by rank, at that step: value, and x in the run

    def add(self, rank: int, bad: np.ndarray) -> None:
        """`bad` holds the columns of a curve's series whose values are not finite."""
        own, step, value, x = bad[:, 0].tolist()
        self._count += bad.shape[1]
        if (own, step) < self.at:
            self.at, self._first = (own, step), {}
        if (own, step) == self.at:
            self._first.setdefault(rank, (value, x))

    def flag(self) -> Flag | None:
        if not self._first:
            return None
        lowest = min(self._first)
        value, x = self._first[lowest]
        return Flag(
            value=format_number(value),
            step=int(self.at[1]),
            x=int(x),
            rank=lowest,
            count=self._count,
            values=name_values(value for value, _ in self._first.values()),
            logged_by=name_ranks_briefly(self._first),
        )
