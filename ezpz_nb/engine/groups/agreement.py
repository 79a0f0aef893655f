"""Makes the ranks that hold shards of a model take an update all together, or not at all.

They vote in the store, because a collective can succeed on one rank and fail on another. Each set of ranks
has two keys. One counts the votes. The other, the verdict, is changed only by compare-and-set, and holds:

- the number of updates that all have agreed on, or nothing before the first;
- `stop N`, if a rank has refused to go on after N updates;
- `waived`, if the ranks update without a vote for the rest of the cell.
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

_MIN_POLL_SECONDS = 1e-4
_POLL_SECONDS_PER_RANK = 2e-5  # the store has one server for all ranks
_MAX_POLL_SECONDS = 0.02


class Agreement:
    def __init__(self, store: Any, interrupts: Interrupts) -> None:
        self.waiting = False
        self._store = store
        self._interrupts = interrupts
        self.begin(0, ())

    def begin(self, cell: int, ranks: Collection[int]) -> None:
        self._cell = cell
        self._ranks = frozenset(ranks)
        self._failed_ranks: frozenset[int] = frozenset()
        self._waived = False
        self._keys: dict[frozenset[int], str] = {}
        self._rounds = Counter[str]()

    def abandon(self, cell: int, ranks: Collection[int]) -> None:
        """These ranks have failed, and will vote no more. Called on a side thread."""
        if cell == self._cell:
            self._failed_ranks = self._failed_ranks.union(ranks)

    def abandon_all(self) -> None:
        self._failed_ranks = self._ranks

    def waive(self, cell: int) -> None:
        """Stop voting, because the cell does not update on all ranks alike. Called on a side thread."""
        if cell == self._cell:
            self._waived = True

    def reach(self, holders: frozenset[int]) -> bool:
        """Vote for an update. Either every rank in `holders` returns, or each that calls this raises.

        Return whether all have agreed on it, which they have not if they take no vote.
        """
        if holders not in self._keys:
            self._keys[holders] = self._key_for(holders)
        key = self._keys[holders]
        if not key:
            return False
        self._interrupts.check()
        self.waiting = True
        try:
            verdict = self._vote(key, holders)
        finally:
            self.waiting = False
        if verdict == "waived":
            self._keys[holders] = ""
        elif verdict == "stop":
            self._interrupts.check()
            raise GroupAbandoned("Another rank will not take this update, so no rank does.")
        return verdict == "go"

    def _key_for(self, holders: frozenset[int]) -> str:
        """Return the store key of these ranks, or "" if they take no vote."""
        if len(holders) <= 1 or not holders.issubset(self._ranks):
            return ""
        checksum = zlib.crc32(repr(sorted(holders)).encode())
        return f"ezpz_nb/agreement/{self._cell}/{min(holders)}/{checksum}"

    def _vote(self, key: str, holders: frozenset[int]) -> str:
        """Return "go", "stop" or "waived"."""
        done = self._rounds[key]
        undecided = str(done) if done else ""
        verdict_key = f"{key}/verdict"
        began = time.monotonic()

        def propose(value: str) -> str:
            return compare_set(self._store, verdict_key, undecided, value)

        is_last_voter = self._store.add(key, 1) == (done + 1) * len(holders)
        verdict = propose(str(done + 1)) if is_last_voter else undecided
        while verdict == undecided:
            if self._interrupts.pending or self._failed_ranks & holders:
                verdict = propose(f"stop {done}")
            elif self._waived:
                verdict = propose("waived")
            else:
                waited = time.monotonic() - began
                seconds = max(_MIN_POLL_SECONDS, _POLL_SECONDS_PER_RANK * len(holders), waited / 8)
                time.sleep(min(seconds, _MAX_POLL_SECONDS))
                verdict = peek(self._store, verdict_key)
        # A fast rank may have stopped the next round already. This round has then passed.
        if verdict.startswith("stop") and int(verdict.split()[1]) <= done:
            return "stop"
        self._rounds[key] += 1
        return "waived" if verdict == "waived" else "go"
