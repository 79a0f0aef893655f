"""Merges the ranks' outputs into one sequence, in which what several ranks share appears once."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")

HOLD_SECONDS = 1.0
# A rank whose latest items were all its own, as under `if rank == 0`, is kept waiting less.
_SHORT_HOLD_SECONDS = 0.1
_SOLO_STREAK = 3
# Items that arrived this close together leave together, and so in the order of their ranks.
_TOGETHER_SECONDS = 0.25


class OutputMerger(Generic[Item]):
    """Each rank's order is kept. An item waits a moment for the other ranks to produce the same key."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._open = set(ranks)
        self._queues: dict[int, deque[tuple[Hashable, Item, float]]] = {}
        self._at_front: dict[Hashable, set[int]] = {}
        self._holders: dict[Hashable, Counter[int]] = {}
        self._solo: tuple[int, int] = (-1, 0)  # the rank that alone gave the latest items, and how many

    def add(self, rank: int, key: Hashable, item: Item, now: float) -> None:
        if rank not in self._queues:
            self._queues[rank] = deque()
            self._at_front.setdefault(key, set()).add(rank)
        self._queues[rank].append((key, item, now))
        self._holders.setdefault(key, Counter())[rank] += 1

    def finish(self, rank: int) -> None:
        self._open.discard(rank)

    def oldest_arrival(self) -> float:
        return min((queue[0][2] for queue in self._queues.values()), default=float("inf"))

    def take(self, now: float, everything: bool = False) -> list[tuple[list[int], Item]]:
        """Return the items whose time has come, each as its lowest rank gave it, with all who gave it."""
        taken: list[tuple[list[int], Item]] = []
        if not self._queues:
            return taken
        everything = everything or not self._open
        cutoff = float("inf") if everything else self._cutoff(now)
        while self._queues:
            count = len(taken)
            for rank in sorted(self._queues):
                while rank in self._queues and self._is_due(rank, cutoff):
                    taken.append(self._pop(rank))
            if len(taken) == count:
                # Ranks that give the same items in different orders wait for each other.
                overdue = [
                    rank
                    for rank, queue in self._queues.items()
                    if everything or now - queue[0][2] > 2 * HOLD_SECONDS
                ]
                if not overdue:
                    break
                taken.append(self._pop(min(overdue)))
        return taken

    def _cutoff(self, now: float) -> float:
        soloist, streak = self._solo
        if streak >= _SOLO_STREAK and self._queues.keys() == {soloist}:
            return now - _SHORT_HOLD_SECONDS
        oldest = self.oldest_arrival()
        return now - HOLD_SECONDS + _TOGETHER_SECONDS if now - oldest >= HOLD_SECONDS else float("-inf")

    def _is_due(self, rank: int, cutoff: float) -> bool:
        key, _, arrived = self._queues[rank][0]
        front = self._at_front[key]
        if len(self._holders[key]) > len(front):  # another rank has it further back
            return False
        return arrived <= cutoff or (len(front) == len(self._queues) and self._open <= front)

    def _pop(self, rank: int) -> tuple[list[int], Item]:
        key = self._queues[rank][0][0]
        ranks = sorted(self._at_front.pop(key))
        item, holders = self._queues[ranks[0]][0][1], self._holders[key]
        for member in ranks:
            queue = self._queues[member]
            queue.popleft()
            holders[member] -= 1
            if not holders[member]:
                del holders[member]
            if queue:
                self._at_front.setdefault(queue[0][0], set()).add(member)
            else:
                del self._queues[member]
        if not holders:
            del self._holders[key]
        streak = self._solo[1] if self._solo[0] == rank else 0
        self._solo = (rank, streak + 1 if len(ranks) == 1 else 0)
        return ranks, item
