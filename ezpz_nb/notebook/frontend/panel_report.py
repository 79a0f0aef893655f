"""A status as the JupyterLab panel gets it: totals and one page of ranks, in a world of any size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from ezpz_nb.views.status import describe_idle_job, describe_snapshot

_PAGE_SIZE = 16
_SORT_ORDER = {"dead": 0, "stuck": 1}  # with several pages, these come first


def _matching(ranks: Sequence[RankStatus], word: str, world_size: int) -> list[RankStatus]:
    try:
        chosen = set(parse_ranks(word, world_size))
    except UsageError:
        return [rank for rank in ranks if word in f"{rank.host} {rank.device} {rank.state}".lower()]
    return [rank for rank in ranks if rank.rank in chosen]


def describe_ranks(status: ClusterStatus, wanted: str = "", page: int = 0) -> dict[str, Any]:
    """Each word of `wanted` is a list of ranks, or part of a host, device or state. All must match."""
    ranks = list(status.ranks)
    for word in wanted.lower().split():
        ranks = _matching(ranks, word, len(status.ranks))
    if len(ranks) > _PAGE_SIZE:
        ranks.sort(key=lambda rank: _SORT_ORDER.get(rank.state, len(_SORT_ORDER)))
    last_page = (len(ranks) - 1) // _PAGE_SIZE
    page = max(0, min(page, last_page))
    living = [rank for rank in status.ranks if rank.state != "dead"]
    return {
        "state": status.state,
        "background": status.background,
        "time_left": status.time_left,
        "job": status.job,
        "going_back": status.going_back,
        "can_resume": status.can_resume,
        "snapshot": describe_snapshot(status),
        "idle": describe_idle_job(status),
        "size": len(status.ranks),
        "hosts": len({rank.host for rank in status.ranks}),
        "counts": dict(Counter(rank.state for rank in status.ranks)),
        "memory": sum(rank.memory for rank in living),
        "device_memory": sum(rank.device_memory for rank in living),
        "matches": len(ranks),
        "page": page,
        "page_size": _PAGE_SIZE,
        "ranks": [vars(rank) for rank in ranks[page * _PAGE_SIZE : (page + 1) * _PAGE_SIZE]],
    }
