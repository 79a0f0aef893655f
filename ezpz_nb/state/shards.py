"""Where a rank's part of a tensor lies in the whole, and putting the parts together."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ezpz_nb.protocol.inspection import Region
from ezpz_nb.views import regions


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of a tensor. A plain tensor is a shard that is all of its whole."""

    local: Any
    shape: tuple[int, ...]  # of the whole
    start: tuple[int, ...] | None  # None if the part is no single block of the whole, as a partial sum is not
    placement: str = ""  # for the user to read; empty for a plain tensor
    flat: bool = False  # `local` and `start` refer to the flattened whole
    ranks: tuple[int, ...] = ()  # those that hold the whole between them
    is_split: bool = False  # other ranks have other parts, and not just copies

    @classmethod
    def whole(cls, tensor: Any) -> Shard:
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.dim())

    def region(self) -> Region:
        return {"start": self.start, "size": tuple(self.local.shape), "flat": self.flat}


def assemble(shape: Sequence[int], dtype: str, flat: bool, blocks: Collection[regions.Block]) -> Assembly:
    """Begin a whole tensor on the CPU, into which the caller is going to put these blocks."""
    import torch

    tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device="cpu")
    return Assembly(tensor, flat, regions.missing(shape, flat, blocks))


@dataclass(frozen=True)
class Assembly:
    tensor: Any
    flat: bool  # the blocks refer to the flattened tensor
    missing: list[regions.Block]  # what none of the blocks covers

    def put(self, block: regions.Block, values: Any) -> None:
        target = self.tensor.view(-1) if self.flat else self.tensor
        target[tuple(slice(start, end) for start, end in block)] = values

    def fill_with_nan(self) -> bool:
        """Mark the missing blocks, before any part is put in. Return False if the dtype has no NaN."""
        has_nan = self.tensor.is_floating_point() or self.tensor.is_complex()
        if has_nan:
            self.tensor.fill_(math.nan)
        return has_nan
