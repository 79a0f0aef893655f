"""Describes a hang: which ranks wait, and where each rank is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from ezpz_nb.protocol.collective_counts import ranks_ahead
from ezpz_nb.protocol.ranks import by_ranks
from ezpz_nb.protocol.replies import VOTE, Whereabouts
from ezpz_nb.session.faults.probing import Probes, counts_of

_MAX_PLACES = 12
NO_ANSWER = "no answer; compiled code may be holding the GIL"
HEADING = "Some ranks have been waiting for the others:"


def list_by_ranks(texts: Mapping[int, str]) -> str:
    lines = [f"  {ranks}: {text}" for ranks, text in by_ranks(texts)]
    if len(lines) > _MAX_PLACES:
        lines[_MAX_PLACES:] = [f"  and {len(lines) - _MAX_PLACES} more"]
    return "\n".join(lines)


def _call_of(probe: Whereabouts) -> str:
    if probe["call"]:
        return probe["call"]
    # On an accelerator a collective returns at once, and the rank waits at some later line.
    return "a collective queued on its device" if probe["unsettled"] else ""


def waiting_ranks(probes: Probes, running: Collection[int]) -> set[int]:
    ahead = ranks_ahead(counts_of(probes))
    waiting = set()
    for rank, probe in probes.items():
        is_communicating = probe["call"] not in ("", "backward", "wait")
        # In any other call the rank may just be computing. It waits only if it is ahead of a peer.
        if rank in running and (is_communicating or (rank in ahead and _call_of(probe))):
            waiting.add(rank)
    return waiting


def is_vote_hopeless(probes: Probes, running: Collection[int]) -> bool:
    """Whether ranks wait to agree on an update while all others have finished, or wait elsewhere."""
    voters = {rank for rank in running if rank in probes and probes[rank]["call"] == VOTE}
    return bool(voters) and waiting_ranks(probes, running) == set(running)


def whereabouts(probes: Probes, ranks: Iterable[int], waiting: Collection[int]) -> dict[int, str]:
    """Say what each of `ranks` is doing, and at which line."""
    return {rank: _describe(probes.get(rank), rank in waiting) for rank in ranks}


def _describe(probe: Whereabouts | None, is_waiting: bool) -> str:
    if probe is None:
        return NO_ANSWER
    if is_waiting:
        doing = f"waiting in {_call_of(probe)}"
    elif probe["updating"]:
        doing = "updating"
    else:
        doing = "running"
    return f"{doing} at {probe['where']}" if probe["where"] else doing


def explain(probes: Probes, world_size: int, chosen: Collection[int], running: Collection[int]) -> str:
    """Describe a wait, or return "" if no rank waits."""
    waiting = waiting_ranks(probes, running)
    if not waiting:
        return ""
    places = whereabouts(probes, running, waiting)
    for rank in set(range(world_size)) - set(running):
        places[rank] = "has finished the cell" if rank in chosen else "is not running this cell (--ranks)"
    if waiting == set(running):
        advice = "No rank will join this call. Stop ends the cell and leaves your variables intact."
    else:
        advice = "A slow rank may yet arrive. If not, Stop ends the cell and leaves your variables intact."
    return f"{HEADING}\n{list_by_ranks(places)}\n{advice}"


def fold_stacks(stacks: Mapping[int, list[str] | None]) -> str:
    texts = {}
    for rank, stack in stacks.items():
        lines = [NO_ANSWER] if stack is None else stack
        texts[rank] = "\n".join(f"  {line}" for line in lines or ["idle"])
    return "\n".join(f"{ranks.capitalize()}:\n{text}" for ranks, text in by_ranks(texts))
