"""Lets ranks that hold shards take an update all together, or not at all.

They vote in the store and not by a collective, which can end well on one rank and fail on another. One
atomic key for each team holds the number of its latest update, until a rank puts `stop` or `waived` there.
"""

from __future__ import annotations

import time
import zlib
from collections import Counter
from collections.abc import Collection
from typing import Any

from ezpz_nb.compat.store import compare_set, peek
from ezpz_nb.engine.groups.gate import GroupAbandoned
from ezpz_nb.engine.interrupts import Interrupts

_SHORTEST_PAUSE = 1e-4
_PAUSE_PER_RANK = 2e-5  # one server answers them all
_LONGEST_PAUSE = 0.02


class Agreement:
    def __init__(self, store: Any, interrupts: Interrupts) -> None:
        self.waiting = False
        self._store = store
        self._interrupts = interrupts
        self.begin(0, ())

    def begin(self, cell: int, ranks: Collection[int]) -> None:
        self._cell, self._ranks = cell, frozenset(ranks)
        self._gone: frozenset[int] = frozenset()
        self._waived = False
        self._keys: dict[frozenset[int], str] = {}
        self._rounds = Counter[str]()

    def abandon(self, cell: int, ranks: Collection[int]) -> None:
        """These ranks have failed, and will vote no more. Called on a side thread."""
        if cell == self._cell:
            self._gone = self._gone.union(ranks)

    def abandon_all(self) -> None:
        self._gone = self._ranks

    def waive(self, cell: int) -> None:
        """The cell's code does not update on all ranks alike, so let it. Called on a side thread."""
        self._waived = self._waived or cell == self._cell

    def reach(self, team: frozenset[int]) -> None:
        """Return on every rank of `team`, or raise on all that come."""
        if team not in self._keys:
            whole = len(team) > 1 and team <= self._ranks
            name = f"{min(team)}/{zlib.crc32(repr(sorted(team)).encode())}" if whole else ""
            self._keys[team] = name and f"ezpz_nb/agreement/{self._cell}/{name}"
        if not (key := self._keys[team]):
            return
        self._interrupts.check()
        self.waiting = True
        try:
            verdict = self._vote(key, team)
        finally:
            self.waiting = False
        if verdict == "waived":
            self._keys[team] = ""
        elif verdict == "stop":
            self._interrupts.check()
            raise GroupAbandoned("Another rank will not take this update, so no rank does.")

    def _vote(self, key: str, team: frozenset[int]) -> str:
        done = self._rounds[key]
        before, began = str(done or ""), time.monotonic()

        def propose(value: str) -> str:
            return compare_set(self._store, f"{key}/verdict", before, value)

        last = self._store.add(key, 1) == (done + 1) * len(team)
        verdict = propose(str(done + 1)) if last else before
        while verdict == before:
            if self._interrupts.pending or self._gone & team:
                verdict = propose(f"stop {done}")
            elif self._waived:
                verdict = propose("waived")
            else:
                pause = max(_SHORTEST_PAUSE, _PAUSE_PER_RANK * len(team), (time.monotonic() - began) / 8)
                time.sleep(min(pause, _LONGEST_PAUSE))
                verdict = peek(self._store, f"{key}/verdict")
        # A quick rank may have stopped the next round before a slow one has read the end of this.
        if verdict.startswith("stop") and int(verdict.split()[1]) <= done:
            return "stop"
        self._rounds[key] += 1
        return "waived" if verdict == "waived" else "go"
