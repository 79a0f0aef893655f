"""Whole parameters under ZeRO stage 3. DeepSpeed's `GatheredParameters` ends with a collective."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ezpz_nb.frameworks.deepspeed import shards
from ezpz_nb.frameworks.hooking import replaced_for, skip

# With these, the hooks of a forward pass gather and free parameters, and record the order of modules.
_COORDINATING = ("reset_step", "trace_prologue", "record_module", "fetch_sub_module", "release_sub_module")


@contextmanager
def unsharded(engine: Any, keeps_changes: bool) -> Iterator[None]:
    zero = engine.optimizer
    coordinator = getattr(zero, "parameter_offload", zero).get_param_coordinator()  # it may not train
    parameters = [each for each in engine.module.parameters() if hasattr(each, "ds_tensor")]
    engine.empty_partition_cache()
    gathered = []
    sound: set[int] = set()
    try:
        for parameter in parameters:
            parameter.all_gather()
            gathered.append(parameter)
        # If an accelerator's collective was aborted, a parameter has wrong values from the start.
        sound = {
            id(each) for each in gathered if keeps_changes and (_is_on_disk(each) or _equals_shard(each))
        }
        with replaced_for([coordinator], **dict.fromkeys(_COORDINATING, skip)):
            yield
    finally:
        has_changed = False
        for parameter in gathered:
            is_changed = id(parameter) in sound and (_is_on_disk(parameter) or not _equals_shard(parameter))
            parameter.partition(has_been_updated=is_changed)
            has_changed = has_changed or is_changed
        if has_changed and hasattr(zero, "refresh_fp32_params"):
            zero.refresh_fp32_params()


def _is_on_disk(parameter: Any) -> bool:
    return parameter.ds_tensor.numel() < parameter.ds_tensor.ds_numel


def _equals_shard(parameter: Any) -> bool:
    shard = shards.partition(parameter, parameter.ds_tensor)
    assert shard.start is not None
    values = parameter.detach().flatten().narrow(0, shard.start[0], len(shard.local))
    return torch.allclose(values.to(shard.local.device), shard.local, rtol=0, atol=0, equal_nan=True)
