"""The private torch API that the backends need."""

from __future__ import annotations

from typing import Any


def forget_reduction(ddp: Any) -> None:
    """Make DDP forget a backward pass that never finished. Before torch 2.2 it has to be wrapped again."""
    if hasattr(ddp, "_update_process_group"):
        ddp._update_process_group(ddp.process_group)
