"""Where DeepSpeed's ZeRO keeps a rank's part of the gradients and of the optimizer's state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.recovery.deepspeed_private import ENGINES
from ezpz_nb.recovery.tensors import is_instance
from ezpz_nb.transfer.shards import Shard, is_partitioned, partition


def is_engine(value: Any) -> bool:
    return is_instance(value, *ENGINES)


def is_zero(value: Any) -> bool:
    """Whether it is one of ZeRO's wrappers around an optimizer."""
    return is_instance(value, "deepspeed.runtime.base_optimizer", "ZeROOptimizer")


def gradient(parameter: Any) -> Shard | None:
    """They are there only between an accumulation's last backward pass and its update."""
    if is_partitioned(parameter):
        zero = vars(parameter).get("_z3_optimizer")
        if (
            zero is None
            or zero.offload_optimizer
            or not zero.averaged_gradients
            or not parameter.requires_grad
        ):
            return None
        return partition(parameter, zero.get_local_fp32_grad_for_param(parameter))
    mapping = vars(parameter).get("_hp_mapping")
    if mapping is None:
        return None
    gradients = mapping.offload_gradient_dict if mapping.use_offload else mapping.gradient_dict
    if gradients.get(mapping.param_group_index) is None:
        return None
    values = mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
    place = mapping.lp_fragment_address
    own = values.narrow(0, place.start, place.numel) if len(values) == parameter.numel() else values
    return Shard(own, tuple(parameter.shape), (place.start,), "Flat shard (ZeRO)", True, (), True)


def state(zero: Any, inner: Any) -> Iterator[tuple[str, Any]]:
    """ZeRO joins a group's parameters into one row, and gives each rank an equal stretch of it."""
    team, index = (
        tuple(dist.get_process_group_ranks(zero.dp_process_group)),
        dist.get_rank(zero.dp_process_group),
    )
    rows = vars(zero).get("fp32_partitioned_groups_flat")  # stage 3 lends them only for an update
    for number, row in enumerate(rows or [each for group in inner.param_groups for each in group["params"]]):
        for key, values in {"weights": row, **inner.state.get(row, {})}.items():
            if isinstance(values, torch.Tensor) and values.shape == row.shape:
                whole, start = (len(row) * len(team),), (index * len(row),)
                values = Shard(values, whole, start, "Flat shard (ZeRO)", True, team, len(team) > 1)
            if isinstance(values, (torch.Tensor, Shard)):
                yield f"group {number}.{key}", values
