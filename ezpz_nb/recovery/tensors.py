"""Tells whole tensors from shards."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ezpz_nb.compat.kinds import is_dtensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing a module that costs seconds: if it is not loaded, the answer is no."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))  # runs no proxy's code


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor with all its values here. Reading one that FSDP has freed would crash."""
    if type(tensor) not in _PLAIN or tensor.is_meta or hasattr(tensor, "ds_id"):
        return False
    return tensor.layout != torch.strided or tensor.untyped_storage().nbytes() > 0
