"""The private state that DDP and FSDP keep within one iteration, which a fault leaves half done."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist


def is_built(ddp: Any) -> bool:
    return "reducer" in vars(ddp)


def is_in_backward(ddp: Any) -> bool:
    try:
        ddp.reducer._check_reducer_finalized()
    except AttributeError:
        return False
    except RuntimeError:
        return True
    return False


def reset_ddp(ddp: Any) -> bool:
    """Forget the iteration. All replicas must do so together. Return whether this torch can."""
    if not hasattr(ddp, "_update_process_group"):
        return not is_in_backward(ddp)
    settled = torch.tensor(int(ddp._has_rebuilt_buckets), device=ddp.device)
    dist.all_reduce(settled, dist.ReduceOp.MIN, ddp.process_group)
    ddp._update_process_group(ddp.process_group)
    if not settled:
        _agree_on_buckets(ddp)
    ddp.require_backward_grad_sync = True
    return True


def _agree_on_buckets(ddp: Any) -> None:
    # DDP's second forward broadcasts a new layout of gradients, and a fault can leave some ranks without it.
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    ddp._update_process_group(ddp.process_group)  # so that it still learns the order of a real backward


def agree_on_buffers(ddp: Any) -> None:
    # The last forward decides whether the next one broadcasts buffers, and ranks may differ in their last.
    ddp.require_forward_param_sync = True


def fsdp_roots() -> list[Any]:
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    return [
        module
        for module in list(registry)
        if hasattr(module, "_get_fsdp_state") and module._get_fsdp_state()._is_root
    ]


def is_mid_iteration(root: Any) -> bool:
    context = root._get_fsdp_state()._state_ctx
    return context.iter_forward_root is not None or context.post_backward_final_callback_queued
