"""The blocks of a tensor that ranks hold: what they cover, and how they are written."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from ezpz_nb.protocol.inspection import Region

Block = tuple[tuple[int, int], ...]  # the start and the end in each dimension
_MOST_BLOCKS = 3


def block(region: Region) -> Block:
    starts = region["start"] or [0] * len(region["size"])
    return tuple((start, start + size) for start, size in zip(starts, region["size"]))


def volume(part: Block) -> int:
    return math.prod(end - start for start, end in part)


def extent(shape: Sequence[int], flat: bool) -> tuple[int, ...]:
    return (math.prod(shape),) if flat else tuple(shape)


def edges(blocks: Collection[Block], dim: int, size: int) -> list[int]:
    """The indices at which blocks start or end along `dim`, in order, from 0 to `size`."""
    found = {0, size}
    for each in blocks:
        found.update(each[dim])
    return sorted(found)


def missing(shape: Sequence[int], flat: bool, held: Collection[Block]) -> list[Block]:
    """The blocks that none of `held` covers. Those in `held` must lie on a grid, and must not overlap."""
    whole = extent(shape, flat)
    held = {each for each in held if volume(each)}
    if sum(map(volume, held)) >= math.prod(whole):
        return []
    ranges_by_dim = []
    for dim, size in enumerate(whole):
        cuts = edges(held, dim, size)
        ranges_by_dim.append(list(zip(cuts, cuts[1:])))
    return [cell for cell in itertools.product(*ranges_by_dim) if cell not in held]


def spell(name: str, flat: bool, blocks: Sequence[Block]) -> str:
    """Return `weight[16:32, 0:8]`."""
    slices = []
    for each in blocks[:_MOST_BLOCKS]:
        ranges = ", ".join(f"{start}:{end}" for start, end in each)
        slices.append(f"[{ranges}]")
    text = f"{name}.flatten()" if flat else name
    text += " and ".join(slices)
    if len(blocks) > _MOST_BLOCKS:
        text += f" and {len(blocks) - _MOST_BLOCKS} more"
    return text


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
