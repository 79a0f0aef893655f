"""The blocks of a tensor that ranks hold: what they cover, and how they are written."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from ezpz_nb.protocol.inspection import Region

Block = tuple[tuple[int, int], ...]  # from and to, in each dimension
_MOST_BLOCKS = 3


def block(region: Region) -> Block:
    starts = region["start"] or [0] * len(region["size"])
    return tuple((start, start + size) for start, size in zip(starts, region["size"]))


def volume(part: Block) -> int:
    return math.prod(end - start for start, end in part)


def extent(shape: Sequence[int], flat: bool) -> tuple[int, ...]:
    return (math.prod(shape),) if flat else tuple(shape)


def missing(shape: Sequence[int], flat: bool, held: Collection[Block]) -> list[Block]:
    """The blocks that none of `held` covers. Those lie on a grid, and do not overlap."""
    whole, held = extent(shape, flat), {each for each in held if volume(each)}
    if sum(map(volume, held)) >= math.prod(whole):
        return []
    edges = [
        sorted({0, size, *(end for each in held for end in each[dim])}) for dim, size in enumerate(whole)
    ]
    return [cell for cell in itertools.product(*(zip(each, each[1:]) for each in edges)) if cell not in held]


def spell(name: str, flat: bool, blocks: Sequence[Block]) -> str:
    """Return `weight[16:32, 0:8]`."""
    parts = [f"[{', '.join(f'{start}:{end}' for start, end in each)}]" for each in blocks[:_MOST_BLOCKS]]
    more = f" and {len(blocks) - _MOST_BLOCKS} more" if len(blocks) > _MOST_BLOCKS else ""
    return f"{name}{'.flatten()' * flat}{' and '.join(parts)}{more}"


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
