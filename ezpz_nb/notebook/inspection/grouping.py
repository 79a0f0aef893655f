"""Folds what the ranks say by what they have in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from ezpz_nb.protocol.ranks import format_ranks

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group(items: Mapping[int, Item], key: Callable[[Item], Key]) -> dict[Key, list[int]]:
    """Return the ranks by the key of their items."""
    groups: dict[Key, list[int]] = {}
    for rank, item in items.items():
        groups.setdefault(key(item), []).append(rank)
    return groups


def name_groups(groups: Sequence[Sequence[int]]) -> str:
    """Return `0,2-3 | 1`."""
    named = [format_ranks(each, 6) for each in groups[:4]]
    return " | ".join([*named, *[f"{len(groups) - 4} more"] * (len(groups) > 4)])
