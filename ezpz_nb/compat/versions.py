"""The count that torch keeps of the changes to each tensor."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ezpz_nb.compat.abilities import SEE_CHANGES


def changes(tensors: Iterable[torch.Tensor]) -> int:
    """A number that grows when one of the tensors is changed in place, unless that is through `.data`."""
    return sum(each._version for each in tensors if not each.is_inference()) if SEE_CHANGES.on else 0
