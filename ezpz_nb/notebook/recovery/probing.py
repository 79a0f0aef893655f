"""Asks the ranks where they are, without holding up the cell's output."""

from __future__ import annotations

from typing import Any

from ezpz_nb.notebook.ranks.connection import Answers
from ezpz_nb.notebook.ranks.state import World

Snapshot = dict[int, dict[str, Any]]  # a rank that holds the GIL is missing from it

_ANSWER_SECONDS = 0.5


class Prober:
    def __init__(self, world: World, interval: float) -> None:
        self._world = world
        self._interval = interval
        self._answers: Answers | None = None
        self._asked = float("-inf")

    def poll(self, now: float) -> Snapshot | None:
        """Return a snapshot if a new one is complete, and ask for the next when it is due."""
        if self._answers is None:
            if now - self._asked >= self._interval:
                self._answers, self._asked = self._world.link.ask(self._world.alive, "probe"), now
            return None
        if self._answers.waiting and now - self._asked < _ANSWER_SECONDS + self._world.size / 500:
            return None
        snapshot, self._answers = self._answers.within(0), None
        return snapshot
