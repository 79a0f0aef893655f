"""The count that torch keeps of the changes to each tensor."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ezpz_nb.compat.abilities import SEE_CHANGES


def changes_of(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor is changed in place, unless that is through `.data`."""
    return tensor._version if SEE_CHANGES.on and not tensor.is_inference() else 0


def changes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(changes_of, tensors))
