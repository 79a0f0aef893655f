"""Holds the ranks of a running cell at the top of a loop's iteration. It runs on the owner's thread.

Each rank waits at its next top. A rank that is behind another is then let go until it has caught up, so that
in the end all have begun the same collectives, and where possible have taken the same number of steps.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.collective_counts import group_of, has_reached
from ezpz_nb.protocol.replies import ANY_TOP, BETWEEN_STEPS, LOGS, OF_TRAINING_LOOP, STEPS, TopReply
from ezpz_nb.session.ranks.client import Ranks

_POLL_SECONDS = 0.005
Replies = Mapping[int, TopReply]


@dataclass(frozen=True)
class Patience:
    """The seconds after which a hold makes do with less."""

    for_training_loop: float  # then the top of any loop serves, such as an evaluation's
    for_whole_step: float  # then a top in the middle of a step serves
    for_same_step: float  # from when the first rank is held. Then the ranks may be at different steps.
    for_any_loop: float  # then it gives up, if a rank is in no loop
    in_all: float
    needs_same_step: bool = False  # it gives up rather than hold the ranks at different steps


FOR_STOP = Patience(0.4, 0.8, 0.4, 0.0, 1.2)


def for_snapshot(seconds: float) -> Patience:
    return Patience(1.0, min(10.0, seconds / 2), 3.0, 1.0, seconds)


def for_transfer(seconds: float) -> Patience:
    return Patience(1.0, 3.0, 3.0, 0.2, seconds, needs_same_step=True)


async def hold(
    ranks: Ranks, busy: Collection[int], patience: Patience, is_over: Callable[[], bool] = bool
) -> bool:
    """Return whether all are held, or have left their cell. The caller must release them in either case."""
    began = last_in_loop = ranks.now()
    first_held = None
    request = requests.HoldAtTop(None, {}, time.time_ns())
    while asked := ranks.state.running.intersection(busy):
        replies = await ranks.poll(asked, request, max(began + patience.in_all - ranks.now(), _POLL_SECONDS))
        now = ranks.now()
        replies = {rank: each for rank, each in replies.items() if rank in ranks.state.running}
        if len(replies) < len(ranks.state.running.intersection(busy)) or now > began + patience.in_all:
            return False
        if is_over():
            return False
        if any(each["is_held_elsewhere"] or each["is_in_other_loop"] for each in replies.values()):
            return False
        if all(each["is_in_loop"] for each in replies.values()):
            last_in_loop = now
        elif now >= last_in_loop + patience.for_any_loop:
            return False
        held = [each["held_at"] for each in replies.values() if each["held_at"]]
        first_held = (first_held or now) if held else first_held
        wants_same_step = first_held is None or now < first_held + patience.for_same_step
        if not wants_same_step and patience.needs_same_step:
            return False
        targets = _furthest(replies, wants_same_step)
        have_caught_up = all(has_reached(each["progress"], targets) for each in replies.values())
        if len(held) == len(replies) and have_caught_up:
            return len(set(held)) <= 1 or not patience.needs_same_step
        if request.grade is not None:
            await asyncio.sleep(_POLL_SECONDS)
        request = requests.HoldAtTop(_grade(replies, now - began, patience), targets, request.hold)
    return True


def _grade(replies: Replies, waited: float, patience: Patience) -> int:
    if waited >= patience.for_whole_step:
        return ANY_TOP
    has_trained = any(each["has_trained"] for each in replies.values())
    return OF_TRAINING_LOOP if has_trained and waited < patience.for_training_loop else BETWEEN_STEPS


def _furthest(replies: Replies, with_steps: bool) -> dict[str, int]:
    """Return how far the ranks have to come. A receive may well be posted early, so messages do not count."""
    furthest: dict[str, int] = {}
    for reply in replies.values():
        for channel, count in reply["progress"].items():
            if group_of(channel) == channel:
                furthest[channel] = max(furthest.get(channel, 0), count)
    counted_by_all = [kind for kind in (STEPS, LOGS) if _is_on_all(kind, replies)]
    unused = {STEPS, LOGS}.difference(counted_by_all[:1] if with_steps else ())
    return {channel: count for channel, count in furthest.items() if channel not in unused}


def _is_on_all(kind: str, replies: Replies) -> bool:
    counts = [each["progress"][kind] for each in replies.values()]
    return bool(counts) and max(counts) > 0 and (min(counts) > 0 or max(counts) == 1)
