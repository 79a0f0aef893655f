"""Gives a step to the calls that name none, so that ranks line up whatever else some of them log."""

from __future__ import annotations

import re
from typing import Any

_TRAINING_LOSS = re.compile(r"(train(ing)?[/_.])?loss", re.IGNORECASE)


class Steps:
    """Each metric counts its own values, and no other metric's value moves the count of the main one.

    The main metric is the training loss, or until that comes, the first to get a second value. A metric
    that is logged less often, such as a validation loss, is put at the main one's latest step.
    """

    rows = 0  # that have been logged

    def __init__(self, first: int = 0) -> None:
        # Snapshots store these attributes by name.
        self._before_first = first - 1
        self._main = ""
        self._passes = 0  # how often the main metric's step has gone back
        self._latest: dict[str, tuple[int, int]] = {}  # each metric's latest step, and `_passes` at that time
        # The previous call's metrics and step. Most calls name the same metrics again, so for speed
        # they are copied into `_latest` only when a call does not.
        self._names: tuple[str, ...] = ()
        self._step = 0

    def state(self) -> dict[str, Any]:
        return {**vars(self), "_latest": dict(self._latest), "rows": self.rows}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _latest=dict(state["_latest"]))

    def take(self, names: tuple[str, ...], given: int | None) -> int:
        """Return the step of a call that logs these metrics."""
        if names == self._names and self._main:  # the hot path
            if given is None:
                given = self._step + 1
            if given >= self._step:
                self._step = given
                return given
        self._latest.update(dict.fromkeys(self._names, (self._step, self._passes)))
        if not _TRAINING_LOSS.fullmatch(self._main):
            self._main = self._choose_main(names)
        if given is not None:
            step = given
        elif self._main in names:
            step = self._step_of(self._main) + 1
        else:
            step = max(map(self._next_step_of, names))
        if self._main in names and step < self._step_of(self._main):
            self._passes += 1
        self._names = names
        self._step = step
        return step

    def _choose_main(self, names: tuple[str, ...]) -> str:
        for name in names:
            if _TRAINING_LOSS.fullmatch(name):
                return name
        if self._main:
            return self._main
        for name in names:
            if name in self._latest:
                return name
        return ""

    def _step_of(self, name: str) -> int:
        return self._latest[name][0] if name in self._latest else self._before_first

    def _next_step_of(self, name: str) -> int:
        main_step = self._step_of(self._main)
        if name in self._latest:
            _, passes_then = self._latest[name]
            if passes_then < self._passes:  # its count is from an earlier pass, and starts again
                return main_step
        return max(self._step_of(name) + 1, main_step)
