"""Bringing replicas back together after a fault fell between one rank's update and another's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ezpz_nb.dist.collectives import wire_device


def gather(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def broadcast_tensors(tensors: Iterable[torch.Tensor], source: int, group: Any) -> None:
    """Overwrite tensors with those of the world rank `source`, unseen by a pending backward pass."""
    for tensor in tensors:
        sent = tensor.data.to(wire_device(group)).contiguous()
        dist.broadcast(sent, source, group)
        tensor.data.copy_(sent)


def broadcast_optimizer(optimizer: Optimizer, source: int, group: Any) -> None:
    box = [_on_cpu(optimizer.state_dict()) if dist.get_rank() == source else None]
    dist.broadcast_object_list(box, source, group)
    groups = optimizer.param_groups
    optimizer.load_state_dict(box[0])  # type: ignore[arg-type]
    for kept, loaded in zip(groups, optimizer.param_groups):  # a scheduler may hold the old groups
        kept.update(loaded)
    optimizer.param_groups = groups


def mend(parameters: Iterable[torch.Tensor], optimizer: Optimizer, source: int, group: Any) -> bool:
    """Collective: if the replicas differ, copy `source`'s weights and optimizer state. Say if they did."""
    # In mixed precision the optimizer may train float32 copies of the model's parameters.
    trained = [each for settings in optimizer.param_groups for each in settings["params"]]
    weights = list({id(each): each for each in (*parameters, *trained)}.values())
    state = [value for each in trained for value in optimizer.state.get(each, {}).values()]
    sums = [repr(each.detach().double().sum().item()) for each in (*weights, *state) if torch.is_tensor(each)]
    if all(other == sums for other in gather(sums, group)):
        return False
    broadcast_tensors(weights, source, group)
    broadcast_optimizer(optimizer, source, group)
    return True


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value
