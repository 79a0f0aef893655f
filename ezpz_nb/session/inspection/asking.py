"""Gets a summary from every rank that can give one, at one step if they are running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import ObjectView, VariableView
from ezpz_nb.protocol.ranks import group_ranks, name_ranks
from ezpz_nb.protocol.replies import LOGS, UPDATES, HoldPoint
from ezpz_nb.protocol.requests import Request, Value
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.holding import ANY_PAUSE_POINT
from ezpz_nb.session.inspection.differences import Difference, find_differences
from ezpz_nb.session.ranks.client import Ranks, Replies
from ezpz_nb.views.text import name_ranks_briefly

_ANSWER_SECONDS = 3.0
_FIRST_STEP_SECONDS = 1.5  # a cell that has taken no step may never take one
_STEP_SECONDS = 15.0
_NOT_PAUSED = (
    "The cell could not be held at one step, so no tensor was read, and each rank was seen at a moment of "
    "its own. Ranks are held at an ezpz.log call or an optimizer's step."
)


@dataclass(frozen=True)
class Answers(Generic[Value]):
    values: dict[int, Value]
    still: bool  # the ranks' code was paused, so all were read at one moment
    notes: list[str]
    size: int  # the world size
    differences: dict[str, list[Difference]] = field(default_factory=dict)  # by variable


def ask_all(ranks: Ranks, request: Callable[[str, bool], Request[Any]]) -> Answers[Any]:
    """Send every rank `request(job, still)`. For a `Describe`, each value is a whole `ObjectView`."""
    try:
        with (
            exchange.alone(ranks),
            exchange.job(ranks, requests.EndLook) as job,
            _paused_if_possible(ranks) as still,
        ):
            first = request(job, still)
            replies = ranks.owner.run(_look(ranks, first))
            differences = {}
            if still and isinstance(first, requests.ListVariables):
                differences = find_differences(replies.values, partial(_ask_for_parts, ranks, first))
    except KeyboardInterrupt:
        raise exchange.stopped() from None
    dead = set(ranks.state.dead) - set(replies.values)
    notes = []
    for absent, why in ((dead, "dead"), (replies.waiting, "no answer")):
        if absent:
            verb = "is" if len(absent) == 1 else "are"
            notes.append(f"{name_ranks(absent).capitalize()} ({why}) {verb} left out.")
    errors = {rank: error for rank, error in sorted(replies.errors.items()) if rank not in dead}
    failed = [f"On {name_ranks_briefly(who)}: {error}" for error, who in group_ranks(errors, str).items()][:4]
    if not replies.values:
        raise UsageError(failed[0] if failed else f"No rank can answer. {' '.join(notes)}")
    notes += failed
    if not still:
        notes.append(_NOT_PAUSED)
    return Answers(dict(sorted(replies.values.items())), still, notes, ranks.state.size, differences)


def _ask_for_parts(
    ranks: Ranks, first: requests.ListVariables, chosen: Iterable[int], paths: list[list[str]]
) -> dict[int, dict[str, VariableView]]:
    return ranks.owner.run(_collect(ranks, chosen, replace(first, paths=paths))).values


@contextlib.contextmanager
def _paused_if_possible(ranks: Ranks) -> Iterator[bool]:
    """Pause a running cell if that can be done. Yield whether the user's code stands still on all ranks."""
    state = ranks.state
    busy = [rank for rank in state.running if rank not in state.dead]
    # Ranks that all wait for each other stand still already.
    still = all(state.members[rank].vitals.stalled for rank in busy)
    with contextlib.ExitStack() as stack:
        if not still:
            places = ranks.owner.run(ranks.poll(busy, requests.Hold({}, 0), _ANSWER_SECONDS))
            if len(places) == len(busy):
                patience = _STEP_SECONDS if any(map(_has_stepped, places.values())) else _FIRST_STEP_SECONDS
                with contextlib.suppress(UsageError):
                    stack.enter_context(exchange.at_one_step(ranks, busy, patience, ANY_PAUSE_POINT))
                    still = True
        yield still


def _has_stepped(place: HoldPoint) -> bool:
    return any(place["positions"].get(point) for point in (LOGS, UPDATES))


async def _look(ranks: Ranks, request: Request[Any]) -> Replies[Any]:
    replies = await _collect(ranks, ranks.state.alive, request)
    if isinstance(request, requests.Describe):
        return await _with_details(ranks, request.job, replies)
    return replies


async def _with_details(ranks: Ranks, job: str, replies: Replies[Any]) -> Replies[ObjectView]:
    """Complete each rank's reply to `Describe`, which is a brief and a digest of the details.

    Of the ranks with one digest, only the first is asked for the details. If it fails, the next is asked.
    """
    views = Replies[ObjectView](ranks, [*replies.values, *replies.waiting])
    views.errors = dict(replies.errors)
    briefs = {rank: brief for rank, (brief, _) in replies.values.items()}
    digests = {rank: digest for rank, (_, digest) in sorted(replies.values.items())}
    lacking = list(group_ranks(digests, str).values())
    while lacking:
        details = await _collect(ranks, [alike[0] for alike in lacking], requests.SendDetails(job))
        for first, *others in lacking:
            if first in details.values:
                for rank in (first, *others):
                    views.settle(rank, {**briefs[rank], **details.values[first]})
            elif first in details.errors:
                views.settle(first, error=details.errors[first])
        lacking = [others for first, *others in lacking if others and first not in details.values]
    return views


async def _collect(ranks: Ranks, chosen: Iterable[int], request: Request[Value]) -> Replies[Value]:
    """Wait for the replies of the ranks that are still working on `request`.

    A rank that is frozen or holds the GIL does not answer a ping either, and is not waited for.
    """
    replies = ranks.ask(chosen, request)
    while not await ranks.until(lambda: not replies.waiting, _ANSWER_SECONDS / 3):
        pings = ranks.ask(replies.waiting, requests.SendProgress())
        awaited = len(replies.waiting)
        await ranks.until(lambda: not pings.waiting or not replies.waiting, 2 * _ANSWER_SECONDS)  # noqa: B023
        # While replies still arrive, the answers to the pings may only be queued behind them.
        if replies.waiting.issubset(pings.waiting) and len(replies.waiting) == awaited:
            break
    return replies
