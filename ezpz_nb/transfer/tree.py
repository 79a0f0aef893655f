"""The way of a push: from the kernel to one rank, from host to host, and then within each host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ezpz_nb.protocol.ranks import group_ranks

_CHILDREN = 2  # of each rank; more would share one network card, and fewer would make a long chain


def senders(hosts: Mapping[int, str], kernel_host: str) -> dict[int, int | None]:
    """Return the rank from which each rank gets the bytes. One has None, and gets them from the kernel."""
    ranks_by_host = group_ranks(hosts, str)
    in_order = sorted(ranks_by_host, key=lambda host: host != kernel_host)  # the kernel's host comes first
    first_ranks = [ranks_by_host[host][0] for host in in_order]
    tree: dict[int, int | None] = {first_ranks[0]: None}
    tree.update(_binary_tree(first_ranks))
    for host in in_order:
        tree.update(_binary_tree(ranks_by_host[host]))
    return tree


def _binary_tree(ranks: Sequence[int]) -> dict[int, int]:
    """Return the parent of each rank but the first, which is the root."""
    return {rank: ranks[index // _CHILDREN] for index, rank in enumerate(ranks[1:])}
