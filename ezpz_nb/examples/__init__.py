"""Complete training programs: `ezpz_nb.examples.fsdp`, and what it shares with `ezpz_nb.test_dist`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

__all__ = ["fsdp"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
