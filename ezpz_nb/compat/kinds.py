"""Knows torch's classes by name, since they move between releases and their modules are slow to import."""

from __future__ import annotations

from typing import Any


def is_kind(value: Any, package: str, name: str) -> bool:
    """Whether its class, or a base of that, has this name and is defined in or below the package."""
    # A pickler asks this of every object, and `any` would be slower.
    for base in type(value).__mro__:  # noqa: SIM110
        if base.__name__ == name and base.__module__.startswith(package):
            return True
    return False


def is_dtensor(value: Any) -> bool:
    return is_kind(value, "torch.distributed", "DTensor")
