"""Pauses the ranks of a running cell at one step.

A rank can pause at three kinds of pause point: an `ezpz.log` call, an optimizer's update, and a collective.
No kind is known to occur alike on all ranks, so they are tried in that order. A pause is accepted only if
the ranks have also begun the same collectives, and is given up at once if it blocks another rank.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping, Sequence

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.collective_counts import group_of, ranks_ahead
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import COLLECTIVES, LOGS, UPDATES, HoldPoint
from ezpz_nb.session.ranks.client import Ranks

ANY_PAUSE_POINT = (LOGS, UPDATES, COLLECTIVES)  # every kind of pause point, the preferred one first
BETWEEN_UPDATES = (LOGS, UPDATES)  # those at which the weights, the optimizer and its scheduler agree
_ANSWER_SECONDS = 60.0
_POLL_SECONDS = 0.01
# How long to wait before a kind is tried. A log call comes first: only that is known to lie between steps.
_DELAY_SECONDS = {LOGS: 0.0, UPDATES: 1.0, COLLECTIVES: 3.0}
_PARTIAL_PAUSE_SECONDS = 3.0  # how long paused ranks wait for the others to pause
_BLOCKED_SECONDS = 1.0  # the same, if the others are in a collective and have no counts to tell why
_NO_PROGRESS_SECONDS = 5.0  # how long to wait for a pause point that some rank does not reach
_RETRY_SECONDS = 0.5
_NOUNS = {LOGS: "ezpz.log call", UPDATES: "optimizer step", COLLECTIVES: "collective"}

Places = Mapping[int, HoldPoint]  # where each rank is


class Holding:
    def __init__(self, ranks: Ranks, busy: frozenset[int], points: Sequence[str], patience: float) -> None:
        """`points` are the kinds of pause point to try, and `patience` the seconds to try for."""
        self._ranks = ranks
        self._busy = busy
        self._points = points
        self._patience = patience
        self._began = time.monotonic()
        self._number = time.time_ns()
        self._is_last_try = False
        self._failed: set[str] = set()  # the kinds at which the ranks could not be paused together

    def hold(self) -> None:
        """Return once the ranks are paused, or have left their cell.

        The caller must release them, after an error too.
        """
        unusable_since = math.inf
        while places := self._ask({}):
            now = time.monotonic()
            if usable := self._usable(places):
                unusable_since = math.inf
                due = self._due(usable, places)
                if due and self._try(due):
                    return
            elif self._failed and not self._is_last_try:  # a rank may have been slow just once
                self._failed = set()
                self._is_last_try = True
                time.sleep(_RETRY_SECONDS)
            elif self._failed or now > unusable_since + _NO_PROGRESS_SECONDS:
                raise self._refusal(places)
            else:
                unusable_since = min(unusable_since, now)
            if now > self._began + self._patience:
                raise self._refusal(places, f" within {self._patience:.0f} s")
            time.sleep(_POLL_SECONDS)

    def _ask(self, targets: dict[str, int]) -> Places:
        """Set the positions at which the ranks pause. Return where those are that still run the cell."""
        if busy := self._busy & self._ranks.state.running:
            return self._ranks.owner.run(
                self._ranks.call(busy, requests.Hold(targets, self._number), _ANSWER_SECONDS)
            )
        return {}

    def _usable(self, places: Places) -> list[str]:
        """Return the kinds of pause point that have not failed, and that every rank seems to reach."""
        usable = []
        for point in self._points:
            positions = _positions(places, point)
            if point in self._failed or not positions:
                continue
            is_on_some_ranks_only = min(positions) == 0 and max(positions) >= 2
            if not is_on_some_ranks_only:
                usable.append(point)
        return usable

    def _due(self, usable: list[str], places: Places) -> list[str]:
        """Return the kinds to try now. The delay of each counts from that of the best usable one."""
        waited = time.monotonic() - self._began
        due = [point for point in usable if waited >= _DELAY_SECONDS[point] - _DELAY_SECONDS[usable[0]]]
        if UPDATES in usable and min(_positions(places, UPDATES)) > 0:
            # Every rank takes updates, so there is no need to pause at a collective, deep inside a step.
            return [point for point in due if point != COLLECTIVES]
        return due

    def _try(self, points: list[str]) -> bool:
        """Try to pause at one of `points`. Return False if the kinds should be chosen again."""
        # First make each rank wait at its next pause point, so that none runs past the targets.
        places = self._ask(dict.fromkeys(points, 0))
        if not places:
            return True
        targets = _next_targets(places, points)
        some_paused_since = math.inf
        blocked_since = math.inf
        give_up_at = math.inf
        if points == [COLLECTIVES] and UPDATES in self._failed:
            # Ranks that take updates usually begin their collectives in C++, where they cannot be paused.
            give_up_at = time.monotonic() + _NO_PROGRESS_SECONDS
        while places := self._ask(targets):
            now = time.monotonic()
            paused = {rank for rank, place in places.items() if place["held"]}
            are_all_paused = len(paused) == len(places)
            if not paused:
                if now > give_up_at:
                    self._failed.add(COLLECTIVES)
                    return False
                if points != self._due(self._usable(places), places) or now > self._began + self._patience:
                    return False
            elif are_all_paused and self._are_at_one_step(places):
                return True
            else:
                some_paused_since = min(some_paused_since, now)
                blocked_since = min(blocked_since, now) if _may_be_blocked(places, paused) else math.inf
                deadline = min(blocked_since + _BLOCKED_SECONDS, some_paused_since + self._longest_wait())
                if are_all_paused or _is_any_ahead(places, paused) or now > deadline:
                    # Of the kinds at which ranks have paused, the most preferred one is given up.
                    self._failed.add(min((places[rank]["held"] for rank in paused), key=points.index))
                    return False
            time.sleep(_POLL_SECONDS)
        return True

    def _longest_wait(self) -> float:
        """How long paused ranks wait for the rest. A snapshot has no other kind to try, so it waits long."""
        return _PARTIAL_PAUSE_SECONDS if len(self._points) > 1 else self._patience / 2

    def _are_at_one_step(self, places: Places) -> bool:
        """Whether the ranks, which have all paused, are at the same step."""
        stops = places.values()
        point = next(iter(stops))["held"]
        if not _all_equal([(stop["held"], stop["positions"].get(point)) for stop in stops]):
            return False
        if _is_any_ahead(places, places):
            return False
        if point != LOGS:
            return True
        if not _all_equal([stop["step"] for stop in stops]):
            return False
        if self._is_last_try or len(self._points) == 1:
            return True
        # If the user gives no step, ezpz.log numbers its calls, and equal numbers prove little. So while
        # there is another kind to try, the ranks must also have taken as many updates, and be at one line.
        lines = [tuple(stop["lines"]) for stop in stops]
        return _all_equal(_positions(places, UPDATES)) and _all_equal(lines)

    def _refusal(self, places: Places, when: str = "") -> UsageError:
        *others, last = (_NOUNS[point] for point in self._points if _positions(places, point))
        nouns = f"{', '.join(others)} or {last}" if others else last
        sentences = [f"The ranks have no {nouns} in common{when}, so they cannot be held at one step."]
        if silent := [rank for rank, place in places.items() if not place["positions"][LOGS]]:
            sentences.append(f"Nothing has been logged on {name_ranks(silent)}.")
        if len(self._points) > 1 and not _positions(places, UPDATES):
            sentences.append("Without recovery, optimizer steps are not counted.")
        sentences.append("Log the same steps on every rank, or run %ezpz_cluster wait first.")
        return UsageError(" ".join([*sentences, "Nothing was changed."]))


def _all_equal(values: Collection[object]) -> bool:
    return len(set(values)) <= 1


def _positions(places: Places, point: str) -> list[int]:
    """Return how many pause points of this kind each rank has reached; [] unless all ranks count them."""
    try:
        return [place["positions"][point] for place in places.values()]
    except KeyError:
        return []


def _next_targets(places: Places, points: list[str]) -> dict[str, int]:
    """Choose the first position of each kind that no rank has reached yet."""
    targets = {point: max(_positions(places, point)) + 1 for point in points}
    # Prefer to pause at the first kind, such as a log call: wait one step for it before pausing elsewhere.
    for point in points[1:]:
        targets[point] += 1
    return targets


def _is_any_ahead(places: Places, paused: Collection[int]) -> bool:
    """Whether a rank has begun a collective that a paused one has not.

    Sends and receives are left out, because a receive may well be posted early.
    """
    counts = {
        rank: {channel: count for channel, count in place["counts"].items() if group_of(channel) == channel}
        for rank, place in places.items()
    }
    return bool(ranks_ahead(counts, paused))


def _may_be_blocked(places: Places, paused: Collection[int]) -> bool:
    """Whether the other ranks are all in communication calls, with no counts to show whom they wait for."""
    others = [place for rank, place in places.items() if rank not in paused]
    return all(place["communicating"] and not place["counts"] for place in others)
