"""Tells a kept cluster's ranks what has been shown of their output, so that they keep the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ezpz_nb.protocol.requests import Shown
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.system.shell import current_shell

_SECONDS = 1.5  # longer than a line is held back to be merged
_ANSWER_SECONDS = 1.0


def is_shutting_down() -> bool:
    """From then on, what the kernel sends may not reach the page."""
    return bool(getattr(current_shell(), "exit_now", False))


class Receipts:
    def __init__(self, ranks: Ranks, cell: int) -> None:
        self.taken: Counter[int] = Counter()  # events, by rank
        self._ranks, self._cell = ranks, cell
        self._earlier: dict[int, int] = {}
        self._told: dict[int, int] = {}
        self._due = 0.0

    def tick(self, now: float) -> None:
        if now >= self._due and not is_shutting_down():
            for rank, count in self._earlier.items() - self._told.items():
                self._ranks.tell([rank], Shown(self._cell, count))
            self._told, self._earlier, self._due = self._earlier, dict(self.taken), now + _SECONDS

    def close(self, chosen: Iterable[int]) -> None:
        self._ranks.tell(() if is_shutting_down() else chosen, Shown(self._cell, None))

    async def settle(self) -> None:
        """All that was taken has been shown, and this process is about to go."""
        receipts = {rank: Shown(self._cell, count) for rank, count in self.taken.items()}
        await self._ranks.ask_each(receipts).within(_ANSWER_SECONDS)
