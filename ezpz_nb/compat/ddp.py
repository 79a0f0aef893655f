"""The private state that DDP keeps within one iteration, which a fault leaves half done."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat.abilities import RESET_DDP, torch_version


def is_in_backward(ddp: Any) -> bool:
    try:
        if RESET_DDP.on:
            ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def forget_reduction(ddp: Any) -> None:
    """Forget a backward pass that never finished, as far as that takes no collective."""
    if RESET_DDP.on and torch_version() >= (2, 2):
        ddp._update_process_group(ddp.process_group)


def reset(ddp: Any, has_updated: bool) -> bool:
    """Forget the iteration. All replicas must do so together. Return whether this torch can."""
    if not RESET_DDP.on:
        return False
    recording = getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)
    flags = torch.tensor([not ddp._has_rebuilt_buckets, recording, has_updated], device=ddp.device).int()
    dist.all_reduce(flags, dist.ReduceOp.MAX, ddp.process_group)
    unsettled, recording, has_updated = flags.tolist()
    if unsettled and recording and not has_updated:  # a static graph is recorded only once
        return False
    if torch_version() < (2, 2):
        return _replace_reducer(ddp, unsettled)
    ddp._update_process_group(ddp.process_group)
    if unsettled:
        _agree_on_buckets(ddp)
    return True


def _agree_on_buckets(ddp: Any) -> None:
    # DDP's second forward broadcasts a new layout of gradients, and a fault can leave some ranks without it.
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    ddp._update_process_group(ddp.process_group)  # so that it still learns the order of a real backward


def _replace_reducer(ddp: Any, unsettled: bool) -> bool:
    if ddp.static_graph or ddp._get_ddp_logging_data().get("comm_hook"):  # a new reducer would lose these
        return not (ddp.static_graph or unsettled or is_in_backward(ddp))
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(*ddp._build_params_for_reducer(), {}, False)
    ddp._has_rebuilt_buckets = False
    return True


def agree_on_syncing(ddp: Any) -> None:
    ddp.require_backward_grad_sync = True  # the fault may have come in the middle of an accumulation
    # The last forward decides whether the next one broadcasts buffers, and ranks may differ in their last.
    ddp.require_forward_param_sync = True
