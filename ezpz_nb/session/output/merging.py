"""Merges the ranks' outputs into one sequence, in which what several ranks share appears once."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")

HOLD_SECONDS = 1.0
# After a rank has given this many items alone, as under `if rank == 0`, its items are held for less time.
_SOLO_STREAK = 3
_SHORT_HOLD_SECONDS = 0.1
# Items that arrived this close together leave together, and so in the order of their ranks.
_TOGETHER_SECONDS = 0.25


class OutputMerger(Generic[Item]):
    """Each rank's items stay in order. An item waits a moment for the other ranks to give the same key."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._running = set(ranks)  # the ranks that may give more
        # By rank: key, item and time of arrival. A rank with no items has no queue.
        self._queues: dict[int, deque[tuple[Hashable, Item, float]]] = {}
        self._at_front: dict[Hashable, set[int]] = {}  # by key, the ranks whose queue begins with it
        self._holders: dict[Hashable, Counter[int]] = {}  # by key, how often it is in each rank's queue
        self._solo_rank = -1  # the rank that alone gave the latest items
        self._solo_count = 0  # how many

    def add(self, rank: int, key: Hashable, item: Item, now: float) -> None:
        if rank not in self._queues:
            self._queues[rank] = deque()
            self._at_front.setdefault(key, set()).add(rank)
        self._queues[rank].append((key, item, now))
        self._holders.setdefault(key, Counter())[rank] += 1

    def finish(self, rank: int) -> None:
        self._running.discard(rank)

    def oldest_arrival(self) -> float:
        return min(map(self._arrival_of_first, self._queues), default=float("inf"))

    def take(self, now: float, everything: bool = False) -> list[tuple[list[int], Item]]:
        """Return the items that are due. Each is its lowest rank's copy, with all the ranks that gave it."""
        taken: list[tuple[list[int], Item]] = []
        if not self._queues:
            return taken
        everything = everything or not self._running
        cutoff = float("inf") if everything else self._cutoff(now)
        while self._queues:
            count = len(taken)
            for rank in sorted(self._queues):
                while rank in self._queues and self._is_due(rank, cutoff):
                    taken.append(self._pop(rank))
            if len(taken) == count:
                # Ranks that give the same items in different orders would wait for each other for ever.
                overdue = [
                    rank
                    for rank in self._queues
                    if everything or now - self._arrival_of_first(rank) > 2 * HOLD_SECONDS
                ]
                if not overdue:
                    break
                taken.append(self._pop(min(overdue)))
        return taken

    def _arrival_of_first(self, rank: int) -> float:
        _, _, arrived = self._queues[rank][0]
        return arrived

    def _cutoff(self, now: float) -> float:
        """Items that arrived by the time that this returns wait no longer for other ranks."""
        if self._solo_count >= _SOLO_STREAK and self._queues.keys() == {self._solo_rank}:
            return now - _SHORT_HOLD_SECONDS
        if now - self.oldest_arrival() >= HOLD_SECONDS:
            return now - HOLD_SECONDS + _TOGETHER_SECONDS
        return float("-inf")

    def _is_due(self, rank: int, cutoff: float) -> bool:
        key, _, arrived = self._queues[rank][0]
        front = self._at_front[key]
        if len(self._holders[key]) > len(front):  # another rank has it further back
            return False
        if arrived <= cutoff:
            return True
        # It is also due if every rank that has items, or may give more, has given this one.
        return len(front) == len(self._queues) and self._running <= front

    def _pop(self, rank: int) -> tuple[list[int], Item]:
        """Remove the rank's first item from every queue that begins with the same key."""
        key, _, _ = self._queues[rank][0]
        ranks = sorted(self._at_front.pop(key))
        _, item, _ = self._queues[ranks[0]][0]
        holders = self._holders[key]
        for member in ranks:
            queue = self._queues[member]
            queue.popleft()
            holders[member] -= 1
            if not holders[member]:
                del holders[member]
            if queue:
                next_key, _, _ = queue[0]
                self._at_front.setdefault(next_key, set()).add(member)
            else:
                del self._queues[member]
        if not holders:
            del self._holders[key]
        if len(ranks) > 1:
            self._solo_count = 0
        elif rank == self._solo_rank:
            self._solo_count += 1
        else:
            self._solo_count = 1
        self._solo_rank = rank
        return ranks, item
