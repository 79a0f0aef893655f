"""The private state that DDP keeps within one iteration, which a fault leaves half done."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat.abilities import ORDER_DDP, RESET_DDP, torch_version

# For the reducers that `renew` gave their parameters in another order than the model's.
_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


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


def retire(ddp: Any) -> None:
    """For one that cannot be reset. Its hooks would go on reducing, beside those of a new wrapper."""
    if ORDER_DDP.on:
        ddp.reducer._remove_autograd_hooks()


def _agree_on_buckets(ddp: Any) -> None:
    # DDP's second forward broadcasts a new layout of gradients, and a fault can leave some ranks without it.
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    ddp._update_process_group(ddp.process_group)  # so that it still learns the order of a real backward


def _replace_reducer(ddp: Any, unsettled: bool) -> bool:
    if not ORDER_DDP.on:
        return False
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


def gradient_order(ddp: Any) -> list[int] | None:
    """The order in which the next step lays out its gradients, if DDP has learnt one.

    On three or more ranks, a sum's last bits depend on it. Only the first rank's counts.
    """
    if (
        not ORDER_DDP.on
        or "reducer" not in vars(ddp)
        or (ddp.find_unused_parameters and not ddp.static_graph)
    ):
        return None
    facts, times = ddp._get_ddp_logging_data(), ddp.reducer.get_backward_stats()
    given = _orders.get(ddp.reducer)
    if facts.get("has_rebuilt_buckets"):
        order = [*map(int, re.findall("[0-9]+", facts["rebuilt_per_bucket_param_indices"]))]
    elif given or not any(times):
        return given
    else:  # the log is two steps behind
        order = sorted(range(len(times)), key=times.__getitem__)
    return [given[index] for index in order] if given else order


def can_renew(ddp: Any) -> bool:
    """Whether a new reducer can be given the communication hook of the present one."""
    name = ddp._get_ddp_logging_data().get("comm_hook", "") if ORDER_DDP.on and "logger" in vars(ddp) else ""
    return not name or (bool(_hooks(ddp)) and "optim_in_backward" not in name)


def _hooks(ddp: Any) -> list[Any]:
    return vars(ddp).setdefault("_comm_hooks", []) if ORDER_DDP.on else []


def watch_hooks() -> None:
    """Make a torch before 2.3 list a model's communication hooks, as later ones do."""
    kind: Any = torch.nn.parallel.DistributedDataParallel
    register = kind.register_comm_hook

    @functools.wraps(register)
    def listed(self: Any, state: Any, hook: Any) -> None:
        register(self, state, hook)
        _hooks(self).append((hook, state))

    if torch_version() < (2, 3):
        kind.register_comm_hook = listed


def set_order(ddp: Any, order: list[int] | None) -> None:
    """Takes no collective, but all replicas must be given the same order."""
    if not (ORDER_DDP.on and RESET_DDP.on) or "reducer" not in vars(ddp) or not can_renew(ddp):
        return
    count = len(ddp.reducer.get_backward_stats())
    if len(ddp._build_params_for_reducer()[0]) != count:  # some have been frozen since
        return
    fits = order and sorted(order) == [*range(count)] and (ddp.static_graph or not ddp.find_unused_parameters)
    ddp.reducer._remove_autograd_hooks()
    del ddp.reducer, ddp.logger  # first, since their buckets are as large as the model
    renew(ddp, order if fits else None)


def renew(ddp: Any, order: list[int] | None = None) -> None:
    """Give a DDP that has no reducer a new one."""
    hooks, own = [*_hooks(ddp)], vars(ddp)
    state = {**own, "_has_rebuilt_buckets": False, "_static_graph_delay_allreduce_enqueued": False}
    if order:
        lists = [[each[index] for index in order] for each in ddp._build_params_for_reducer()]
        own["_build_params_for_reducer"] = lambda: lists
    # Without the registry's hook, since it is no new model.
    set_state = inspect.unwrap(torch.nn.parallel.DistributedDataParallel.__setstate__)
    try:
        set_state(ddp, state)
    finally:
        own.pop("_build_params_for_reducer", None)
    if order:
        _orders[ddp.reducer] = order
        ddp.reducer._push_all_rebuilt_params()  # the next forward lays them out as listed, and for good
    _hooks(ddp).clear()
    for hook, hook_state in hooks:
        ddp.register_comm_hook(hook_state, hook)
