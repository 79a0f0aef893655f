"""Takes an engine back to just after its last update, for which DeepSpeed has no call."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any


def drop_unfinished_step(engine: Any) -> None:
    engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()
    engine.losses = None
    for timer in getattr(engine.timers, "timers", {}).values():
        timer.reset()
    optimizer = engine.optimizer
    for parameter in engine.module.parameters():  # on a CPU, stage 3's own zero_grad() fails on these
        parameter.grad = None
    optimizer.zero_grad()
    hooks = getattr(optimizer, "_backward_hook_state", None)
    if hooks is not None:
        hooks.reset_for_new_step()
        hooks.backward_active_depth = 0
        hooks.remaining_grad_acc_hooks = 0
    stage = engine.zero_optimization_stage()
    if stage == 3:
        _reset_partitioned_parameters(engine)
    elif stage and hasattr(optimizer, "ipg_buckets"):
        _reset_partitioned_gradients(optimizer)


def _reset_partitioned_gradients(optimizer: Any) -> None:
    for bucket in optimizer.ipg_buckets.values():
        bucket.clear()
    optimizer.params_already_reduced = [False] * len(optimizer.params_already_reduced)
    optimizer.extra_large_param_to_reduce.clear()
    getattr(optimizer, "all_grad_tensors", {}).clear()  # from 0.17.6
    optimizer.averaged_gradients.clear()
    optimizer.reset_partition_gradient_structures()
    optimizer.grads_in_partition = None
    optimizer.grads_in_partition_offset = 0
    optimizer.previous_reduced_grads = defaultdict(list)
    optimizer.ready_for_gradients = False
    optimizer.micro_step_id = -1
    if optimizer.cpu_offload:
        optimizer.reset_cpu_buffers()
        for kind in ("accumulated", "partition_only", "unpublished"):
            getattr(optimizer, f"_offload_{kind}_param_ids", set()).clear()


def _reset_partitioned_parameters(engine: Any) -> None:
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    optimizer = engine.optimizer
    for bucket in optimizer.ipg_buckets.values():
        bucket.params.clear()  # its own clear() would drop the buffer too
        bucket.elements = 0
        bucket.process_group = None
    optimizer.params_already_reduced = dict.fromkeys(optimizer.params_already_reduced, False)
    coordinator = optimizer.parameter_offload.get_param_coordinator()
    in_flight = coordinator._PartitionedParameterCoordinator__inflight_param_registry
    while in_flight:
        parameter, handle = in_flight.popitem()
        with suppress(RuntimeError):  # the repair has cut the all-gather off, and this rank's slice is intact
            handle.wait()
        parameter.ds_status = ZeroParamStatus.AVAILABLE
    for module in engine.module.modules():
        module.applied_pre_backward_ref_cnt = 0
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False
    for parameter in engine.module.parameters():
        if parameter.ds_status == ZeroParamStatus.INFLIGHT:
            parameter.ds_status = ZeroParamStatus.AVAILABLE
    optimizer.parameter_offload.partition_all_parameters()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
