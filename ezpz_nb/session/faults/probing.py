"""Asks the ranks where they are, without holding up the cell's output."""

from __future__ import annotations

from ezpz_nb.protocol.collective_counts import Counts
from ezpz_nb.protocol.replies import Whereabouts
from ezpz_nb.protocol.requests import Probe
from ezpz_nb.session.ranks.client import Ranks, Replies

Probes = dict[int, Whereabouts]  # a rank that holds the GIL is missing

_ANSWER_SECONDS = 0.5
_ANSWER_SECONDS_PER_RANK = 0.002


def counts_of(probes: Probes) -> dict[int, Counts]:
    return {rank: probe["counts"] for rank, probe in probes.items()}


class Prober:
    def __init__(self, ranks: Ranks, interval: float) -> None:
        self._ranks = ranks
        self.interval = interval
        self._replies: Replies[Whereabouts] | None = None
        self.asked = float("-inf")

    def poll(self, now: float) -> Probes | None:
        """Return a round of replies if a new one is complete, and ask for the next when it is due."""
        if self._replies is None:
            if now - self.asked >= self.interval:
                self._replies = self._ranks.ask(self._ranks.state.alive, Probe())
                self.asked = now
            return None
        timeout = _ANSWER_SECONDS + self._ranks.state.size * _ANSWER_SECONDS_PER_RANK
        if self._replies.waiting and now - self.asked < timeout:
            return None
        probes = self._replies.values
        self._replies = None
        return probes
