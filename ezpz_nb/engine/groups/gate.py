"""A barrier before a process group is built, which a rank can leave when it is stopped.

Building a group blocks in C++ until every member has arrived, and nothing can interrupt that. So members
first meet here, in Python. A compare-and-set on one key of the store decides whether all go on or give up.
"""

from __future__ import annotations

import time
from typing import Any

from ezpz_nb.compat.store import compare_set, peek
from ezpz_nb.engine.interrupts import Interrupts


class GroupAbandoned(RuntimeError):
    """Another rank will not help to build this process group, or will not join one of its collectives."""


class Gate:
    def __init__(self, store: Any, interrupts: Interrupts) -> None:
        self.generation = 0  # changes with each repair, so that no key is used twice
        self.closed = False
        self._store = store
        self._interrupts = interrupts
        self._visits: dict[str, int] = {}

    def reopen(self, generation: int) -> None:
        self.generation = generation
        self.closed = False
        self._visits.clear()

    def meet(self, name: str, size: int) -> None:
        """Return on all `size` members, or raise on all of them."""
        visit = self._visits.get(name, 0) + 1
        self._visits[name] = visit
        key = f"ezpz_nb/gate/{self.generation}/{name}/{visit}"
        verdict_key = f"{key}/verdict"
        seconds = 0.0005
        if self._store.add(key, 1) == size:
            compare_set(self._store, verdict_key, "", "go")
        while not (self.closed or self._interrupts.pending or peek(self._store, verdict_key)):
            time.sleep(seconds)
            seconds = min(seconds * 2, 0.02)
        if compare_set(self._store, verdict_key, "", "stop") != "go":
            self._interrupts.check()
            raise GroupAbandoned("Another rank will not join this process group.")
