"""Says who waits for whom, and where everybody is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from ezpz_nb.protocol.collective_counts import ranks_ahead
from ezpz_nb.protocol.ranks import by_ranks
from ezpz_nb.protocol.replies import VOTE, Whereabouts
from ezpz_nb.session.faults.probing import Probes, counts_of

_MAX_PLACES = 12
NO_ANSWER = "no answer; compiled code may be holding the GIL"


def list_by_ranks(texts: Mapping[int, str]) -> str:
    lines = [f"  {ranks}: {text}" for ranks, text in by_ranks(texts)]
    if len(lines) > _MAX_PLACES:
        lines[_MAX_PLACES:] = [f"  and {len(lines) - _MAX_PLACES} more"]
    return "\n".join(lines)


def _call_of(probe: Whereabouts) -> str:
    # An accelerator's collective returns at once, and its rank waits in a later line.
    return probe["call"] or ("a collective queued on its device" if probe["unsettled"] else "")


def waiting_ranks(probes: Probes, running: Collection[int]) -> set[int]:
    ahead = ranks_ahead(counts_of(probes))
    return {
        rank
        for rank, probe in probes.items()
        if rank in running
        and (probe["call"] not in ("", "backward", "wait") or (rank in ahead and _call_of(probe)))
    }


def votes_in_vain(probes: Probes, running: Collection[int]) -> bool:
    """Whether ranks wait to agree on an update while all others have finished, or wait elsewhere."""
    voters = {rank for rank in running if rank in probes and probes[rank]["call"] == VOTE}
    return bool(voters) and waiting_ranks(probes, running) == set(running)


def whereabouts(probes: Probes, ranks: Iterable[int], waiting: Collection[int]) -> dict[int, str]:
    places = {}
    for rank in ranks:
        probe = probes.get(rank)
        if probe is None:
            places[rank] = NO_ANSWER
        else:
            doing = "updating" if probe["updating"] else "running"
            doing = f"waiting in {_call_of(probe)}" if rank in waiting else doing
            places[rank] = f"{doing} at {probe['where']}" if probe["where"] else doing
    return places


def explain(probes: Probes, world_size: int, chosen: Collection[int], running: Collection[int]) -> str:
    """Describe a wait, or return nothing if nobody waits."""
    waiting = waiting_ranks(probes, running)
    if not waiting:
        return ""
    places = whereabouts(probes, running, waiting)
    for rank in set(range(world_size)) - set(running):
        places[rank] = "has finished the cell" if rank in chosen else "is not running this cell (--ranks)"
    if waiting == set(running):
        advice = "Nobody is on the way. Stop ends the cell and keeps your variables."
    else:
        advice = "A slow rank may yet arrive. If not, Stop ends the cell and keeps your variables."
    return f"Some ranks have been waiting for the others:\n{list_by_ranks(places)}\n{advice}"


def fold_stacks(stacks: Mapping[int, list[str] | None]) -> str:
    texts = {
        rank: f"  {NO_ANSWER}" if stack is None else "\n".join(f"  {line}" for line in stack or ["idle"])
        for rank, stack in stacks.items()
    }
    return "\n".join(f"{ranks.capitalize()}:\n{text}" for ranks, text in by_ranks(texts))
