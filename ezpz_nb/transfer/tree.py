"""The way of a push: from the kernel to one rank, from host to host, and then within each host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ezpz_nb.protocol.ranks import group_ranks

_TAKERS = 2  # more would share one network card, and fewer make a long chain


def senders(hosts: Mapping[int, str], kernel_host: str) -> dict[int, int | None]:
    """Return the rank from which each rank takes the bytes. One has None, and takes them from the kernel."""
    teams = sorted(group_ranks(hosts, str).items(), key=lambda team: team[0] != kernel_host)
    tree: dict[int, int | None] = {teams[0][1][0]: None}
    for ranks in ([ranks[0] for _, ranks in teams], *(ranks for _, ranks in teams)):
        tree.update(_below_the_first(ranks))
    return tree


def _below_the_first(ranks: Sequence[int]) -> dict[int, int]:
    return {rank: ranks[index // _TAKERS] for index, rank in enumerate(ranks[1:])}
