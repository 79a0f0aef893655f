"""What the collectives on plain values share: who takes part, and what can be sent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import devices, placement
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    import torch


def alone(what: str) -> bool:
    """Whether this is a single process with no group. Several ranks with none are a mistake."""
    if placement.has_group():
        return False
    size = placement.world_size()
    if size > 1:
        raise UsageError(f"{what} needs a process group for its {size} ranks: call setup_torch() first.")
    return True


def members(what: str, group: Any = None) -> list[int]:
    """The world ranks of `group`, in its own order."""
    import torch.distributed as dist

    if alone(what):
        return [0]
    if dist.get_rank(group) < 0:
        raise UsageError(f"Rank {dist.get_rank()} is not in this group: call {what} on its members only.")
    return dist.get_process_group_ranks(group or dist.group.WORLD)  # type: ignore[arg-type]


def wire_device(group: Any = None) -> torch.device:
    """The device whose tensors a group can send."""
    import torch
    import torch.distributed as dist

    if "gloo" not in dist.get_backend(group) and (own := devices.own_device()).type in devices.ACCELERATORS:
        return own
    return torch.device("cpu")


def gather_objects(value: Any, group: Any = None) -> list[Any]:
    """Collective: return every member's value."""
    import torch.distributed as dist

    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
