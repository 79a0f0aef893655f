"""Where ZeRO holds a rank's part of the parameters, the gradients and the optimizer's state.

The gradients are there only between the last backward pass of an accumulation and its update.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.frameworks.base import FlatParameter, Slot
from ezpz_nb.state.shards import Shard

_PLACEMENT = "Flat shard (ZeRO)"


def partition(parameter: Any, values: Any) -> Shard:
    """`values` are laid out as stage 3's slice of the parameter, which is padded on the last ranks."""
    group = parameter.ds_process_group or dist.group.WORLD
    start = min(dist.get_rank(group) * parameter.ds_tensor.ds_numel, parameter.ds_numel)
    unpadded = values.detach()[: parameter.ds_numel - start]
    ranks = tuple(dist.get_process_group_ranks(group))
    return Shard(
        unpadded, tuple(parameter.ds_shape), (start,), "Flat shard (ZeRO 3)", True, ranks, len(ranks) > 1
    )


def gradient_in_stage_3(parameter: Any) -> Shard | None:
    zero = vars(parameter).get("_z3_optimizer")
    if zero is None or zero.offload_optimizer or not zero.averaged_gradients:
        return None
    return partition(parameter, zero.get_local_fp32_grad_for_param(parameter))


def gradient_in_stages_1_and_2(parameter: Any) -> Shard | None:
    mapping = vars(parameter).get("_hp_mapping")
    if mapping is None:  # no part of this parameter is in this rank's slice
        return None
    gradients = mapping.offload_gradient_dict if mapping.use_offload else mapping.gradient_dict
    if gradients.get(mapping.param_group_index) is None:
        return None
    values = mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
    place = mapping.lp_fragment_address
    if len(values) == parameter.numel():
        values = values.narrow(0, place.start, place.numel)
    return Shard(values, tuple(parameter.shape), (place.start,), _PLACEMENT, flat=True, is_split=True)


def optimizer_state(zero: Any, inner: Any) -> Iterator[tuple[str, Any]]:
    """ZeRO joins the parameters of each group into one flat tensor, and gives each rank an equal slice."""
    ranks = tuple(dist.get_process_group_ranks(zero.dp_process_group))
    own_index = dist.get_rank(zero.dp_process_group)
    # Stage 3 gives its slices to the inner optimizer only for the length of an update.
    slices = vars(zero).get("fp32_partitioned_groups_flat")
    slices = slices or [each for group in inner.param_groups for each in group["params"]]
    for number, weights in enumerate(slices):
        shape, start = (len(weights) * len(ranks),), (own_index * len(weights),)
        for key, values in {"weights": weights, **inner.state.get(weights, {})}.items():
            if not isinstance(values, torch.Tensor):
                continue
            if values.shape == weights.shape:
                values = Shard(values, shape, start, _PLACEMENT, True, ranks, len(ranks) > 1)
            yield f"group {number}.{key}", values


@dataclass(frozen=True, eq=False)
class _MasterSlice(FlatParameter):
    offset: int = 0  # in this rank's flat copy of the weights

    def cut(self, values: Any) -> Shard | None:
        if values is None or values.shape != self.trained.shape:
            return None
        return replace(self.shard, local=values.narrow(0, self.offset, len(self.shard.local)))


def slots(zero: Any) -> list[Slot]:
    if getattr(zero, "swap_optimizer", False):
        raise NotImplementedError("DeepSpeed has its state on NVMe")
    if getattr(zero, "has_moe_layers", False):
        raise NotImplementedError("DeepSpeed gives each rank other experts")
    is_stage_3 = hasattr(zero, "fp32_partitioned_groups_flat")
    return list(_slots_in_stage_3(zero) if is_stage_3 else _slots_in_stages_1_and_2(zero))


def _slots_in_stage_3(zero: Any) -> Iterator[Slot]:
    for number, (parameters, trained) in enumerate(zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat)):
        offset = 0
        for parameter in parameters:
            size = parameter.ds_tensor.ds_numel
            shard = partition(parameter, trained.narrow(0, offset, size))
            own = _MasterSlice(shard, [], trained, offset=offset)
            yield Slot(parameter, zero.sub_group_to_group_id[number], trained, own, is_master_copy=True)
            offset += size


def _slots_in_stages_1_and_2(zero: Any) -> Iterator[Slot]:
    ranks = tuple(range(dist.get_world_size()))
    groups = zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups
    for number, parameters in enumerate(groups):
        (trained,) = zero.optimizer.param_groups[number]["params"]
        for parameter in parameters:
            if (mapping := parameter._hp_mapping) is None:
                yield Slot(parameter, number, None, is_master_copy=True)
                continue
            place, start = mapping.hp_fragment_address, mapping.lp_fragment_address.start
            values = trained.detach().narrow(0, place.start, place.numel)
            shard = Shard(values, tuple(parameter.shape), (start,), _PLACEMENT, True, ranks, len(ranks) > 1)
            own = _MasterSlice(shard, [], trained, offset=place.start)
            yield Slot(parameter, number, trained, own, is_master_copy=True)
