"""The private torch API that the backends need."""

from __future__ import annotations

from typing import Any


def forget_reduction(ddp: Any) -> None:
    """Make DDP forget a backward pass that never finished. Before torch 2.2 it has to be wrapped again."""
    if hasattr(ddp, "_update_process_group"):
        ddp._update_process_group(ddp.process_group)


def drop_whole_gradients(root: Any) -> None:
    """FSDP's own reset keeps the gradients that were not yet scattered, and adds them to the next step's."""
    for module in root.modules():
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            for parameter in getattr(group, "fsdp_params", ()):
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None


def forget_iteration(root: Any) -> None:
    """Make FSDP forget a pass that never finished. The call fails on a model that has not run yet."""
    if hasattr(root, "reset_iter_state") and root._get_fsdp_state()._is_root:
        root.reset_iter_state()
