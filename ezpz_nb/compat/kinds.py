"""Knows torch's classes by name, since they move between releases and their modules are slow to import."""

from __future__ import annotations

from typing import Any


def is_kind(value: Any, package: str, name: str) -> bool:
    """Whether its class, or a base of that, has this name and is defined in or below the package."""
    return any(base.__name__ == name and base.__module__.startswith(package) for base in type(value).__mro__)


def is_dtensor(value: Any) -> bool:
    return is_kind(value, "torch.distributed", "DTensor")
