"""Where ZeRO holds a rank's part of the parameters, the gradients and the optimizer's state.

The gradients are there only between the last backward pass of an accumulation and its update.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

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
