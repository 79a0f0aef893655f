"""The paged optimizers of bitsandbytes.

Their state is in the driver's managed memory, which torch takes for the CPU's. An attribute of the tensor
says so. On a copy in ordinary memory that attribute would be false, and the next step would end the process.
"""

from __future__ import annotations

from typing import Any

import torch

from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device
from ezpz_nb.frameworks.base import Adapter
from ezpz_nb.frameworks.lookup import register


@register
class PagedState(Adapter):
    @classmethod
    def reduce_other(cls, value: Any) -> Any:
        return (paged_copy, (value.detach(),)) if is_in_managed_memory(value) else NotImplemented


def is_in_managed_memory(value: Any) -> bool:
    return type(value) is torch.Tensor and bool(getattr(value, "is_paged", False))


def paged_copy(values: torch.Tensor) -> torch.Tensor:
    """Return a tensor in new managed memory. A rank on the CPU has none, and needs none."""
    device = own_device()
    if not accelerator.is_accelerator(device.type):
        return values
    from bitsandbytes import functional

    paged = functional.get_paged(*values.shape, dtype=values.dtype, device=device)
    functional.GlobalPageManager.get_instance().paged_tensors.append(paged)
    return paged.copy_(values)
