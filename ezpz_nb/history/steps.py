"""Gives a step to the calls that name none, so that ranks line up whatever else some of them log."""

from __future__ import annotations

import re

_TRAINING_LOSS = re.compile(r"(train(ing)?[/_.])?loss", re.IGNORECASE)


class Steps:
    """Each metric counts its own values, and no other metric's value moves the count of the main one.

    The main metric is the training loss, or until that comes, the first to get a second value. A metric
    that is logged less often, such as a validation loss, is put at the main one's latest step.
    """

    def __init__(self, first: int = 0) -> None:
        self._before_first = first - 1
        self._main = ""
        self._passes = 0  # how often the main metric's step has gone back
        self._latest: dict[str, tuple[int, int]] = {}  # each metric's step, and the passes at that time
        # Most calls name the same metrics as the one before, so `_latest` lacks the latest call's.
        self._names: tuple[str, ...] = ()
        self._step = 0

    def take(self, names: tuple[str, ...], given: int | None) -> int:
        """Return the step of a call that logs these metrics."""
        if names == self._names and self._main and (given is None or given >= self._step):
            step = self._step = self._step + 1 if given is None else given
            return step
        self._latest.update(dict.fromkeys(self._names, (self._step, self._passes)))
        if not _TRAINING_LOSS.fullmatch(self._main):
            repeated = (name for name in names if name in self._latest)
            self._main = next(filter(_TRAINING_LOSS.fullmatch, names), self._main or next(repeated, ""))
        if given is not None:
            step = given
        elif self._main in names:
            step = self._step_of(self._main) + 1
        else:
            step = max(map(self._next_step_of, names))
        if self._main in names and step < self._step_of(self._main):
            self._passes += 1
        self._names, self._step = names, step
        return step

    def _step_of(self, name: str) -> int:
        return self._latest[name][0] if name in self._latest else self._before_first

    def _next_step_of(self, name: str) -> int:
        main = self._step_of(self._main)
        if name in self._latest and self._latest[name][1] < self._passes:
            return main
        return max(self._step_of(name) + 1, main)
