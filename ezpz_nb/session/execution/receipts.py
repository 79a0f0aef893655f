"""Under --keep, tells the ranks how much of their output has been shown. They store the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ezpz_nb.protocol.requests import Shown
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.system.shell import current_shell

_INTERVAL_SECONDS = 1.5  # longer than a line is held back to be merged
_ANSWER_SECONDS = 1.0


def is_shutting_down() -> bool:
    """Whether the kernel is shutting down, so that what it sends may not reach the page."""
    return bool(getattr(current_shell(), "exit_now", False))


class Receipts:
    def __init__(self, ranks: Ranks, cell: int) -> None:
        self.taken: Counter[int] = Counter()  # how many output events the kernel has received, by rank
        self._ranks = ranks
        self._cell = cell
        self._taken_at_last_tick: dict[int, int] = {}
        self._told: dict[int, int] = {}
        self._due = 0.0

    def tick(self, now: float) -> None:
        """Confirm the events that had been received one interval ago. Those have been shown by now."""
        if now >= self._due and not is_shutting_down():
            for rank, count in self._taken_at_last_tick.items() - self._told.items():
                self._ranks.tell([rank], Shown(self._cell, count))
            self._told = self._taken_at_last_tick
            self._taken_at_last_tick = dict(self.taken)
            self._due = now + _INTERVAL_SECONDS

    def close(self, chosen: Iterable[int]) -> None:
        if not is_shutting_down():
            self._ranks.tell(chosen, Shown(self._cell, None))

    async def settle(self) -> None:
        """Confirm every event that was received. Call this after showing them, before the process ends."""
        receipts = {rank: Shown(self._cell, count) for rank, count in self.taken.items()}
        await self._ranks.ask_each(receipts).within(_ANSWER_SECONDS)
