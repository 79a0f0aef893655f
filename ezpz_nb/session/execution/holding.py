"""Brings the ranks of a running cell to a stand at one step.

A clock counts something that ranks do: logging a step, updating an optimizer, or beginning a collective.
None is known to run alike on all ranks. So they are tried in that order, and a stand counts only if the
ranks have also begun the same collectives. One that keeps another rank waiting is given up at once.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Collection, Mapping, Sequence

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.collective_counts import group_of, ranks_ahead
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import COLLECTIVES, LOGS, UPDATES, HoldPoint
from ezpz_nb.session.ranks.client import Ranks

ANY_CLOCK = (LOGS, UPDATES, COLLECTIVES)
_ANSWER_SECONDS = 60.0
_POLL_SECONDS = 0.01
# How long the better clocks have to themselves. A log is the one place that is known to lie between steps.
_HEAD_STARTS = {LOGS: 0.0, UPDATES: 1.0, COLLECTIVES: 3.0}
_LONGEST_STAND_SECONDS = 3.0
_BLOCKED_SECONDS = 1.0  # in a collective, for ranks that keep no counts
_UNEVEN_SECONDS = 5.0  # until a clock that stands still on a rank is taken to do so for good
_REST_SECONDS = 0.5
_NOUNS = {LOGS: "ezpz.log call", UPDATES: "optimizer step", COLLECTIVES: "collective"}

Places = Mapping[int, HoldPoint]


class Holding:
    def __init__(self, ranks: Ranks, busy: frozenset[int], clocks: Sequence[str], patience: float) -> None:
        """`patience` is how long to wait for a step, while the ranks run on."""
        self._ranks, self._busy, self._clocks, self._patience = ranks, busy, clocks, patience
        self._began = time.monotonic()
        self._is_last_try = False
        self._failed: set[str] = set()

    def hold(self) -> None:
        """Return with the ranks held, or out of their cell. The caller releases them, also after an error."""
        hopeless_since = math.inf
        while places := self._ask({}):
            now = time.monotonic()
            if usable := self._usable(places):
                hopeless_since = math.inf
                if (due := self._due(usable, places)) and self._try(due):
                    return
            elif self._failed and not self._is_last_try:  # a rank may have been slow just once
                self._failed, self._is_last_try = set(), True
                time.sleep(_REST_SECONDS)
            elif self._failed or now > hopeless_since + _UNEVEN_SECONDS:
                raise self._refusal(places)
            else:
                hopeless_since = min(hopeless_since, now)
            if now > self._began + self._patience:
                raise self._refusal(places, f" within {self._patience:.0f} s")
            time.sleep(_POLL_SECONDS)

    def _ask(self, targets: dict[str, int]) -> Places:
        if busy := self._busy & self._ranks.state.running:
            return self._ranks.owner.run(self._ranks.call(busy, requests.Hold(targets), _ANSWER_SECONDS))
        return {}

    def _usable(self, places: Places) -> list[str]:
        """Leave out the clocks that have failed, and those that run on only some ranks."""
        found = {clock: _positions(places, clock) for clock in self._clocks if clock not in self._failed}
        return [clock for clock, each in found.items() if each and (min(each) > 0 or max(each) < 2)]

    def _due(self, usable: list[str], places: Places) -> list[str]:
        waited = time.monotonic() - self._began
        due = [clock for clock in usable if waited >= _HEAD_STARTS[clock] - _HEAD_STARTS[usable[0]]]
        if UPDATES in usable and min(_positions(places, UPDATES)) > 0:
            return [clock for clock in due if clock != COLLECTIVES]  # which lie deep inside a step
        return due

    def _try(self, clocks: list[str]) -> bool:
        """Return False once the clocks should be chosen again."""
        # No rank passes its next place until the furthest one's position is known.
        if not (places := self._ask(dict.fromkeys(clocks, 0))):
            return True
        # A lesser clock lets one more step pass, in which a better one may come.
        targets = {clock: max(_positions(places, clock)) + 1 + (clock != clocks[0]) for clock in clocks}
        stood_since = blocked_since = math.inf
        # Ranks that update have their collectives in C++ as a rule, where they cannot be held.
        is_long_shot = clocks == [COLLECTIVES] and UPDATES in self._failed
        give_up_at = time.monotonic() + _UNEVEN_SECONDS if is_long_shot else math.inf
        while places := self._ask(targets):
            now, held = time.monotonic(), {rank for rank, place in places.items() if place["held"]}
            if not held:
                if now > give_up_at:
                    self._failed.add(COLLECTIVES)
                    return False
                if clocks != self._due(self._usable(places), places) or now > self._began + self._patience:
                    return False
            elif len(held) == len(places) and self._agree(places):
                return True
            else:
                stood_since = min(stood_since, now)
                blocked_since = min(blocked_since, now) if _may_be_blocked(places, held) else math.inf
                if (
                    len(held) == len(places)
                    or _is_ahead(places, held)
                    or now > min(blocked_since + _BLOCKED_SECONDS, stood_since + self._longest_stand())
                ):
                    self._failed.add(min((places[rank]["held"] for rank in held), key=clocks.index))
                    return False
            time.sleep(_POLL_SECONDS)
        return True

    def _longest_stand(self) -> float:
        """A snapshot has no other clock, and is worth the wait for a rank that is on its way."""
        return _LONGEST_STAND_SECONDS if len(self._clocks) > 1 else self._patience / 2

    def _agree(self, places: Places) -> bool:
        def same(values: Collection[object]) -> bool:
            return len(set(values)) <= 1

        each, clock = places.values(), next(iter(places.values()))["held"]
        if not same([(one["held"], one["positions"].get(clock)) for one in each]) or _is_ahead(
            places, places
        ):
            return False
        if clock != LOGS:
            return True
        # With no step given, equal numbers prove little. If these differ too, another clock is safer.
        alike = same(_positions(places, UPDATES)) and same([tuple(one["lines"]) for one in each])
        return same([one["step"] for one in each]) and (alike or self._is_last_try or len(self._clocks) == 1)

    def _refusal(self, places: Places, when: str = "") -> UsageError:
        *others, last = (_NOUNS[clock] for clock in self._clocks if _positions(places, clock))
        nouns = f"{', '.join(others)} or {last}" if others else last
        silent = [rank for rank, place in places.items() if not place["positions"][LOGS]]
        notes = [f" Nothing has been logged on {name_ranks(silent)}."] if silent else []
        if len(self._clocks) > 1 and not _positions(places, UPDATES):
            notes.append(" Without recovery, optimizer steps are not counted.")
        return UsageError(
            f"The ranks have no {nouns} in common{when}, so they cannot be held at one step.{''.join(notes)} "
            "Log the same steps on every rank, or run %ezpz_cluster wait first. Nothing was changed."
        )


def _positions(places: Places, clock: str) -> list[int]:
    """Empty unless every rank has this clock."""
    with contextlib.suppress(KeyError):
        return [place["positions"][clock] for place in places.values()]
    return []


def _is_ahead(places: Places, held: Collection[int]) -> bool:
    """Whether a rank has begun a collective that a held one has not. A receive may well be begun early."""
    counts = {
        rank: {channel: count for channel, count in place["counts"].items() if group_of(channel) == channel}
        for rank, place in places.items()
    }
    return bool(ranks_ahead(counts, held))


def _may_be_blocked(places: Places, held: Collection[int]) -> bool:
    late = [place for rank, place in places.items() if rank not in held]
    return all(place["communicating"] and not place["counts"] for place in late)
