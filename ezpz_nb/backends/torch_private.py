"""The private torch API that the backends need."""

from __future__ import annotations

from typing import Any

# What FSDP's objects hold only between the start of a forward pass and the end of its backward.
_WITHIN_AN_ITERATION = {
    *("iter_forward_root", "post_backward_final_callback_queued", "_modules_to_run_forward"),
    *("post_forward_order", "_post_forward_indices", "_reshard_after_forward_event"),
    *("all_gather_state", "_all_gather_result", "reduce_scatter_state", "reduce_scatter_states"),
    *("_all_reduce_state", "_partial_reduce_output", "_post_reduce_event"),
}


def forget_reduction(ddp: Any) -> None:
    """Make DDP forget a backward pass that never finished. Before torch 2.2 it has to be wrapped again."""
    if hasattr(ddp, "_update_process_group"):
        ddp._update_process_group(ddp.process_group)


def _parameter_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def forget_iteration(root: Any) -> None:
    """Make FSDP forget a pass that never finished, and the gradients that were not yet scattered."""
    state = root._get_fsdp_state()
    if state._is_root and hasattr(root, "reset_iter_state"):  # it fails on a model that has not run yet
        root.reset_iter_state()
    elif state._is_root:
        _forget_by_hand(state)
    sharded = [module for module in root.modules() if hasattr(module, "_get_fsdp_state")]
    for module in sharded:
        for group in _parameter_groups(module._get_fsdp_state()):
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None


def _forget_by_hand(root: Any) -> None:
    """For torch 2.6 to 2.12, which have no call for it."""
    shared = root._comm_ctx
    for name, stream in vars(shared).items():
        if name.endswith("_stream"):  # the buffers that are dropped below may be in use there
            root._device_handle.current_stream().wait_stream(stream)
    states = root._state_ctx.all_states
    groups = [group for state in states for group in _parameter_groups(state)]
    for holder in (shared, root._state_ctx, *states, *groups):
        for name in _WITHIN_AN_ITERATION & vars(holder).keys():
            value = getattr(holder, name)
            setattr(holder, name, type(value)() if isinstance(value, (list, set, dict, bool)) else None)
    for part in (*states, *groups):
        part._training_state = type(part._training_state).IDLE
    for group in groups:
        group.reshard()
