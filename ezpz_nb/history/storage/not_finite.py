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
        self.first_position = (math.inf, math.inf)  # the x on the metric's own axis, and the step
        self._count = 0
        self._first: dict[int, tuple[float, float]] = {}  # by rank, at that step: value, and x in the run

    def add(self, rank: int, not_finite: np.ndarray) -> None:
        """`not_finite` holds the columns of a curve's series whose values are NaN or infinite."""
        own_x, step, value, run_x = not_finite[:, 0].tolist()
        self._count += not_finite.shape[1]
        position = (own_x, step)
        if position < self.first_position:
            self.first_position = position
            self._first = {}
        if position == self.first_position:
            self._first.setdefault(rank, (value, run_x))

    def flag(self) -> Flag | None:
        if not self._first:
            return None
        lowest = min(self._first)
        value, x = self._first[lowest]
        _, step = self.first_position
        return Flag(
            value=format_number(value),
            step=int(step),
            x=int(x),
            rank=lowest,
            count=self._count,
            values=name_values(value for value, _ in self._first.values()),
            logged_by=name_ranks_briefly(self._first),
        )
