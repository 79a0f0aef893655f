"""Knows torch's classes by name, since they move between releases and their modules are slow to import."""

from __future__ import annotations

from typing import Any


def is_kind(value: Any, module: str, name: str) -> bool:
    """Whether its class, or a base of that, has this name and is defined somewhere under `module`."""
    return any(kind.__name__ == name and kind.__module__.startswith(module) for kind in type(value).__mro__)


def is_dtensor(value: Any) -> bool:
    return is_kind(value, "torch.distributed", "DTensor")


def is_fsdp(value: Any) -> bool:
    """Whether either generation of FSDP has taken this module over."""
    return any(
        is_kind(value, "torch.distributed", name) for name in ("FSDPModule", "FullyShardedDataParallel")
    )
