"""Sets of ranks as text: `0,2-3`."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from ezpz_nb.protocol.errors import UsageError

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_ranks(items: Mapping[int, Item], key: Callable[[Item], Key]) -> dict[Key, list[int]]:
    """Return the ranks by the key of their items."""
    groups: dict[Key, list[int]] = {}
    for rank, item in items.items():
        groups.setdefault(key(item), []).append(rank)
    return groups


def format_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """Return `0,2-3` for ranks 0, 2 and 3. Ranges after the first `most` are replaced by `…`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spelled = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    if len(spelled) < len(runs):
        spelled.append("…")
    return ",".join(spelled)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return `rank 1` or `ranks 0,2-3`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {format_ranks(distinct)}"


def by_ranks(texts: Mapping[int, str]) -> list[tuple[str, str]]:
    """Group equal texts, as pairs such as ("ranks 0-2", text), lowest rank first."""
    groups = group_ranks(dict(sorted(texts.items())), str)
    return [(name_ranks(ranks), text) for text, ranks in groups.items()]


def parse_ranks(text: str, world_size: int) -> tuple[int, ...]:
    """Read `0,2-3`, with or without the brackets of an output label."""
    ranks: set[int] = set()
    for part in text.strip().strip("[]").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        if not match:
            raise UsageError(f"Cannot read the ranks {text!r}: write them like 0,2-3.")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UsageError(f"The range {first}-{last} runs backwards: write {last}-{first}.")
        check_rank(last, world_size)
        ranks.update(range(first, last + 1))
    return tuple(sorted(ranks))


def check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise UsageError(f"There is no rank {rank}: choose from {name_ranks(range(world_size))}.")
