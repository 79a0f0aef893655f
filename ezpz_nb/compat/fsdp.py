"""The private state that FSDP keeps within one iteration, which a fault leaves half done."""

from __future__ import annotations

import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ezpz_nb.compat.abilities import READ_FSDP1, RESET_FSDP, RESET_FSDP1, torch_version

# What FSDP's objects hold only between the start of a forward pass and the end of its backward.
_WITHIN_AN_ITERATION = {
    *("iter_forward_root", "post_backward_final_callback_queued", "_modules_to_run_forward"),
    *("post_forward_order", "_post_forward_indices", "_reshard_after_forward_event"),
    *("all_gather_state", "_all_gather_result", "reduce_scatter_state", "reduce_scatter_states"),
    *("_all_reduce_state", "_partial_reduce_output", "_post_reduce_event"),
}


def roots() -> list[Any]:
    """Return the sharded models that have run."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = list(registry._module_state_mapping) if registry and RESET_FSDP.on else []
    return [each for each in modules if hasattr(each, "_get_fsdp_state") and each._get_fsdp_state()._is_root]


def is_mid_iteration(root: Any) -> bool:
    context = root._get_fsdp_state()._state_ctx
    return context.iter_forward_root is not None or context.post_backward_final_callback_queued


def _parameter_groups(state: Any) -> list[Any]:
    return list(
        filter(None, state._fsdp_param_groups if torch_version() >= (2, 12) else [state._fsdp_param_group])
    )


def gathered_parameters(module: Any) -> list[tuple[Any, Any]]:
    """After a forward pass a module may show whole parameters. Pair each with its shard."""
    state = module._get_fsdp_state() if RESET_FSDP.on and hasattr(type(module), "_get_fsdp_state") else None
    own = [each for group in (_parameter_groups(state) if state else ()) for each in group.fsdp_params]
    return [(each._unsharded_param, each.sharded_param) for each in own if hasattr(each, "_unsharded_param")]


def forget_iteration(root: Any) -> bool:
    """Forget a pass that never finished, and its unscattered gradients. Return whether this torch can."""
    if not RESET_FSDP.on:
        return False
    state = root._get_fsdp_state()
    if state._is_root and hasattr(root, "reset_iter_state"):  # it fails on a model that has not run yet
        root.reset_iter_state()
    elif state._is_root:
        _forget_by_hand(state)
    sharded = [module for module in root.modules() if hasattr(module, "_get_fsdp_state")]
    for module in sharded:
        for group in _parameter_groups(module._get_fsdp_state()):
            for parameter in group.fsdp_params:
                if "unsharded_accumulated_grad" in vars(parameter):  # later, a view of the gradient below
                    parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
    return True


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


def is_wrapper_built(wrapper: Any) -> bool:
    """The functions from here on are for FullyShardedDataParallel, and those above for `fully_shard`."""
    return "training_state" in vars(wrapper) and "params" in vars(wrapper)


def forget_wrapper_iteration(wrapper: Any) -> bool:
    """Reset one wrapper, and not those inside it. Return whether this torch can."""
    if not RESET_FSDP1.on:
        return False
    wrapper.training_state = type(wrapper.training_state).IDLE
    if wrapper._is_root is None:  # it has not run
        return True
    wrapper._post_backward_callback_queued = False
    wrapper._exec_order_data.handles_post_forward_order.clear()
    wrapper._exec_order_data.current_order_index = 0
    if wrapper._handle:
        _forget_flat_parameter(wrapper._handle)
    return True


def _forget_flat_parameter(handle: Any) -> None:
    flat = handle.flat_param
    if hooks := vars(flat).pop("_post_backward_hook_state", None):
        hooks[-1].remove()
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index, flat._post_backward_called = None, False
    if not handle.is_sharded(flat):
        flat.grad = None  # it is of the whole parameter
    vars(flat).pop("_saved_grad_shard", None)
    handle.reshard(True)
    handle.post_reshard()


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's stretch of one parameter, within its shard of a flat one."""

    places: list[tuple[Any, str]]  # the modules that have it, each with its name there
    shape: tuple[int, ...]
    start: int  # in the parameter
    offset: int  # in the shard
    values: Any
    flat: Any
    original: Any  # with use_orig_params, the tensor that stands for it

    @property
    def trained(self) -> Any:
        """The tensor that an optimizer gets."""
        return self.flat if self.original is None else self.original

    def gradient(self) -> Any:
        saved = getattr(self.flat, "_saved_grad_shard", None) if self.original is None else None
        return self.trained.grad if saved is None else saved

    def cut(self, values: Any) -> Any:
        """Return its stretch of what has the shape of `trained`, and None for anything else."""
        if values is None or not values.dim():
            return None
        if self.original is not None:
            return values.flatten() if values.numel() == len(self.values) else None
        fits = values.shape == _own_shard(self.flat).shape
        return values.narrow(0, self.offset, len(self.values)) if fits else None


def _own_shard(flat: Any) -> Any:
    return getattr(flat, "_local_shard", flat).detach()  # the first forward pass sets it


def flat_shares(wrapper: Any) -> list[Share]:
    if not (READ_FSDP1.on and RESET_FSDP1.on and wrapper._handle):
        return []
    flat, shares = wrapper._handle.flat_param, {}
    own, originals = _own_shard(flat), flat._params or [None] * len(flat._shapes)
    listed = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, originals)
    for (name, module, _), shape, share, original in listed:
        start, offset = share.intra_param_start_idx or 0, share.offset_in_shard or 0
        values = own.narrow(0, offset, share.numel_in_shard or 0)
        shares[id(module), name] = Share(
            [(module, name)], tuple(shape), start, offset, values, flat, original
        )
    for tied in flat._shared_param_infos:
        shares[id(tied.prim_module), tied.prim_param_name].places.append((tied.module, tied.param_name))
    return list(shares.values())


def unflattened(state: dict[str, Any], parameters: dict[str, Any], flat: Container[int]) -> dict[str, Any]:
    """Return a module's attributes with `parameters` in place of the flat ones, whose ids are `flat`."""
    others = {name: each for name, each in state["_parameters"].items() if id(each) not in flat}
    kept = {name: each for name, each in state.items() if name not in parameters and id(each) not in flat}
    return {**kept, "_parameters": {**parameters, **others, **parameters}}
