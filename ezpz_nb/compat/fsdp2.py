"""`fully_shard`: where it is wrong, and the private state of an iteration, which a fault leaves half done."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ezpz_nb.compat.abilities import RESET_FSDP, torch_version
from ezpz_nb.protocol.errors import UsageError

# What FSDP's objects hold only between the start of a forward pass and the end of its backward.
_WITHIN_AN_ITERATION = {
    *("iter_forward_root", "post_backward_final_callback_queued", "_modules_to_run_forward"),
    *("post_forward_order", "_post_forward_indices", "_reshard_after_forward_event"),
    *("all_gather_state", "_all_gather_result", "reduce_scatter_state", "reduce_scatter_states"),
    *("_all_reduce_state", "_partial_reduce_output", "_post_reduce_event"),
}


def check_backend(mesh: Any) -> None:
    torch = sys.modules["torch"]
    is_gloo = mesh.device_type == "cpu" or torch.distributed.get_backend(mesh.get_group(0)) == "gloo"
    if is_gloo and mesh.size() > 1 and torch_version() < (2, 9):
        raise UsageError(
            f"Over gloo, the FSDP of torch {torch.__version__} fails or gives wrong gradients: "
            "use torch 2.9 or newer, or DDP."
        )


@functools.cache
def refuse_gloo_where_it_is_wrong() -> None:
    """Check the user's own calls of `fully_shard`, through a class: they may have imported it already."""
    if not (2, 6) <= torch_version() < (2, 9):
        return
    import wrapt

    def guard(module: Any) -> None:
        describe_mesh = module.FSDPMeshInfo.__post_init__

        def checked(self: Any) -> None:
            check_backend(self.mesh)
            describe_mesh(self)

        module.FSDPMeshInfo.__post_init__ = checked

    wrapt.register_post_import_hook(guard, "torch.distributed.fsdp._fully_shard._fsdp_common")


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
