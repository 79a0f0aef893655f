"""Gets a summary from every rank that can give one, at one step if they are running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import ObjectView
from ezpz_nb.protocol.ranks import group_ranks, name_ranks
from ezpz_nb.protocol.replies import LOGS, UPDATES
from ezpz_nb.protocol.requests import Request, Value
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.holding import ANY_CLOCK
from ezpz_nb.session.ranks.client import Ranks, Replies
from ezpz_nb.views.text import name_ranks_briefly

_ANSWER_SECONDS = 3.0
_FIRST_STEP_SECONDS = 1.5  # a cell that has taken no step may never take one
_STEP_SECONDS = 15.0
_RUNNING = (
    "The cell could not be held at one step, so no tensor was read, and each rank was seen at a moment of "
    "its own. Ranks are held at an ezpz.log call or an optimizer's step."
)


@dataclass(frozen=True)
class Answers(Generic[Value]):
    values: dict[int, Value]
    still: bool  # all were read at one moment
    notes: list[str]
    size: int  # of the world


def ask_all(ranks: Ranks, request: Callable[[str, bool], Request[Any]]) -> Answers[Any]:
    """`request` takes the fields of a `Look`. A `Describe` gives whole views."""
    try:
        with exchange.alone(ranks), exchange.job(ranks, requests.EndLook) as job, _standing(ranks) as still:
            replies = ranks.owner.run(_look(ranks, request(job, still)))
    except KeyboardInterrupt:
        raise exchange.stopped() from None
    dead = set(ranks.state.dead) - set(replies.values)
    notes = [
        f"{name_ranks(absent).capitalize()} ({why}) {'is' if len(absent) == 1 else 'are'} left out."
        for absent, why in ((dead, "dead"), (replies.waiting, "no answer"))
        if absent
    ]
    errors = {rank: error for rank, error in sorted(replies.errors.items()) if rank not in dead}
    failed = [f"On {name_ranks_briefly(who)}: {error}" for error, who in group_ranks(errors, str).items()][:4]
    if not replies.values:
        raise UsageError(failed[0] if failed else f"No rank can answer. {' '.join(notes)}")
    notes += failed + [_RUNNING] * (not still)
    return Answers(dict(sorted(replies.values.items())), still, notes, ranks.state.size)


@contextlib.contextmanager
def _standing(ranks: Ranks) -> Iterator[bool]:
    """Hold a running cell if that can be done. Yield whether the ranks' own code stands still."""
    state = ranks.state
    busy = [rank for rank in state.running if rank not in state.dead]
    with contextlib.ExitStack() as stack:
        still = all(
            state.members[rank].vitals.stalled for rank in busy
        )  # or they wait for each other for good
        places = {} if still else ranks.owner.run(ranks.poll(busy, requests.Hold({}), _ANSWER_SECONDS))
        if len(places) == len(busy) and not still:
            steps = any(each["positions"].get(clock) for each in places.values() for clock in (LOGS, UPDATES))
            with contextlib.suppress(UsageError):
                patience = _STEP_SECONDS if steps else _FIRST_STEP_SECONDS
                stack.enter_context(exchange.at_one_step(ranks, busy, patience, ANY_CLOCK))
                still = True
        yield still


async def _look(ranks: Ranks, request: Request[Any]) -> Replies[Any]:
    replies = await _collect(ranks, ranks.state.alive, request)
    return (
        await _with_details(ranks, request.job, replies)
        if isinstance(request, requests.Describe)
        else replies
    )


async def _with_details(ranks: Ranks, job: str, replies: Replies[Any]) -> Replies[ObjectView]:
    """Ranks with equal details get one copy between them, from the first that gives it."""
    views = Replies[ObjectView](ranks, [*replies.values, *replies.waiting])
    views.errors, briefs = dict(replies.errors), dict(sorted(replies.values.items()))
    lacking = list(group_ranks(briefs, lambda reply: reply[1]).values())
    while lacking:
        details = await _collect(ranks, [alike[0] for alike in lacking], requests.SendDetails(job))
        for first, *others in lacking:
            if first in details.values:
                for rank in (first, *others):
                    views.settle(rank, {**briefs[rank][0], **details.values[first]})
            elif first in details.errors:
                views.settle(first, error=details.errors[first])
        lacking = [others for first, *others in lacking if others and first not in details.values]
    return views


async def _collect(ranks: Ranks, chosen: Iterable[int], request: Request[Value]) -> Replies[Value]:
    """Wait for the ranks that are at work on it. One that is frozen or holds the GIL gives no sign."""
    replies = ranks.ask(chosen, request)
    while not await ranks.until(lambda: not replies.waiting, _ANSWER_SECONDS / 3):
        signs, awaited = ranks.ask(replies.waiting, requests.SendProgress()), len(replies.waiting)
        await ranks.until(lambda: not signs.waiting or not replies.waiting, 2 * _ANSWER_SECONDS)  # noqa: B023
        # While replies still come, the signs may only be queued behind them.
        if replies.waiting <= signs.waiting and len(replies.waiting) == awaited:
            break
    return replies
