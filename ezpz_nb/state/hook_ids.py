"""torch numbers hooks in each process, so a new hook could replace one that came from another process."""

from __future__ import annotations

import sys


def next_id() -> int:
    hooks = sys.modules.get("torch.utils.hooks")
    return hooks.RemovableHandle.next_id if hooks else 0


def reserve(senders_next_id: int) -> None:
    """Call this after loading the sender's objects. If they did not need torch, they had no hooks."""
    if hooks := sys.modules.get("torch.utils.hooks"):
        hooks.RemovableHandle.next_id = max(hooks.RemovableHandle.next_id, senders_next_id)
