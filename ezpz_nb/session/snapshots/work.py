"""What a save and a restore share: long requests with a progress line, and naming variables by rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.requests import Request, Value
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.ranks.client import UNTIL_STOPPED, Ranks, Replies
from ezpz_nb.snapshot.folders import RANDOM
from ezpz_nb.views.text import format_bytes

_PROGRESS_SECONDS = 1.0


def ask_each(
    ranks: Ranks, asked: Mapping[int, Request[Value]], notice: Notice | None, doing: str, total: int = 0
) -> dict[int, Value]:
    """Send each rank its own request, and show `doing` while they take long. `total` is in bytes."""

    async def ask() -> dict[int, Value]:
        replies = ranks.ask_each(asked)
        while not await ranks.until(lambda: replies.errors or not replies.waiting, _PROGRESS_SECONDS):
            await _show(ranks, replies, notice, doing, total)
        return await replies.all(UNTIL_STOPPED)

    try:
        return ranks.owner.run(ask())
    except EzpzError as error:
        raise UsageError(f"{doing} failed. {error}") from None


async def _show(ranks: Ranks, replies: Replies[Value], notice: Notice | None, doing: str, total: int) -> None:
    if notice:
        answers = await ranks.poll(
            {*replies.waiting, *replies.values}, requests.SendProgress(), _PROGRESS_SECONDS
        )
        done = sum(each["bytes"] for each in answers.values())
        amount = ""
        if done:
            amount = (
                f": {format_bytes(done)} of {format_bytes(total)}" if total else f": {format_bytes(done)}"
            )
        if replies.waiting:
            notice.show(f"{doing}{amount}, still on {name_ranks(replies.waiting)}.")


def require_working_ranks(ranks: Ranks) -> None:
    state = ranks.state
    if state.dead or state.stuck or state.lost_collectives:
        raise UsageError("A restore takes working ranks: run %ezpz_cluster restart first.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"its {name}" if name == RANDOM else f"`{name}`" for name in names)


def name_failures(heading: str, by_rank: Mapping[int, Mapping[str, str]], size: int) -> list[str]:
    """Return a line for each variable and reason, under a heading; or nothing."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, failures in by_rank.items():
        for failure in failures.items():
            alike.setdefault(failure, []).append(rank)
    lines = []
    for (name, reason), ranks in alike.items():
        where = f" on {name_ranks(ranks)}" if len(ranks) < size else ""
        lines.append(f"  {listed([name])}{where}: {reason}")
    return [heading, *lines] if lines else []
