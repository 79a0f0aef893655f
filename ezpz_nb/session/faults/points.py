"""Chooses the point from which each rank can go on after a fault. It runs on the owner's thread."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.collective_counts import Counts, ranks_ahead
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import PointOffer, PointOffers
from ezpz_nb.session.ranks.client import Ranks

_ANSWER_SECONDS = 30.0
_STUCK_SECONDS = 1.5  # the user has pressed Stop twice, and is waiting for the prompt
Offers = Mapping[int, PointOffers]


async def choose(ranks: Ranks, cell: int, chosen: Collection[int]) -> tuple[str | None, int | None]:
    """Return "" if the cell can go on, the reason if it cannot, and None if it was in no loop.

    The second value is the number of an earlier cell that can go on too.
    """
    state = ranks.state
    alive = [rank for rank in chosen if rank not in state.dead]
    listing = {aside: requests.ListPoints(cell, aside) for aside in (False, True)}
    replies = ranks.ask_each({rank: listing[rank in state.stuck] for rank in alive})
    offers = await replies.within(_STUCK_SECONDS if state.stuck else _ANSWER_SECONDS)
    indices: dict[int, int] = {}
    problem: str | None
    if not any(each["has_looped"] for each in offers.values()):
        problem = None
    elif silent := [rank for rank in chosen if rank not in offers]:
        problem = f"The place of {name_ranks(silent)} is lost."
    else:
        indices = _agreeing(offers, must_be_alike=bool(state.stuck))
        problem = "" if indices else _describe_problem(offers)
    has_trained = any(each["has_trained"] for each in offers.values())
    choices = {
        (index, aside): requests.ChoosePoint(cell, index, problem or "", has_trained, aside)
        for index in (None, *indices.values())
        for aside in (False, True)
    }
    taken = ranks.ask_each({rank: choices[indices.get(rank), rank in state.stuck] for rank in offers})
    earlier = await taken.within(_STUCK_SECONDS if state.stuck else _ANSWER_SECONDS)
    return problem, next(iter(earlier.values()), None)


def _agreeing(offers: Offers, must_be_alike: bool) -> dict[int, int]:
    """Return the index of an offer for each rank, or nothing if no set of them fits together.

    A stuck rank may wait in an uncounted call, such as MPI's. The ranks must then be in one iteration.
    """
    finished: dict[str, int] = {}  # the collectives that all their ranks have begun
    for each in offers.values():
        for channel, count in each["counts"].items():
            finished[channel] = min(finished.get(channel, count), count)
    usable = {rank: _usable(each, finished) for rank, each in offers.items()}
    choosiest = min(usable, key=lambda rank: len(usable[rank]))
    for _, first_counts, first in usable[choosiest]:
        agreed = dict(first_counts)
        taken: dict[int, tuple[int, Counts]] = {}
        for rank, own in usable.items():
            for index, counts, offer in own:
                is_alike = (offer["place"], offer["iterations"]) == (first["place"], first["iterations"])
                fits = all(agreed.get(channel, count) == count for channel, count in counts.items())
                if fits and (is_alike or not must_be_alike):
                    taken[rank] = index, counts
                    agreed.update(counts)
                    break
        if len(taken) == len(offers) and not ranks_ahead(
            {rank: counts for rank, (_, counts) in taken.items()}
        ):
            return {rank: index for rank, (index, _) in taken.items()}
    return {}


def _usable(own: PointOffers, finished: Counts) -> list[tuple[int, Counts, PointOffer]]:
    floor = {channel: finished[channel] for channel in own["counts"]}
    found: list[tuple[int, Counts, PointOffer]] = []
    for index, offer in enumerate(own["offers"]):
        if offer["counts"] is None and sum(own["counts"].values()) > sum(floor.values()) + 1:
            continue  # an earlier collective is unfinished too, since the host does not wait for a device
        counts = floor if offer["counts"] is None else offer["counts"]
        if counts == floor or not offer["must_not_have_advanced"]:
            found.append((index, counts, offer))
    return found


def _describe_problem(offers: Offers) -> str:
    without = [rank for rank, each in offers.items() if not each["offers"]]
    rank = min(without or [rank for rank, each in offers.items() if each["problem"]] or offers)
    where = offers[rank]["where"] or "the end of the cell"
    why = offers[rank]["problem"] or "the ranks have no point in common to go back to"
    return f"Rank {rank} was at {where}, and {why}."


def agree(offers: Mapping[int, PointOffer]) -> bool:
    """Whether ranks that are held can go on from these points."""
    return not ranks_ahead({rank: each["counts"] or {} for rank, each in offers.items()})
