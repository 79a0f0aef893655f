"""DistributedDataParallel. Its reducer, which is written in C++, cannot be pickled or fully reset."""

from __future__ import annotations

import functools
import inspect
import re
import threading
import weakref
from collections.abc import Collection
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ezpz_nb.compat.abilities import ORDER_DDP, RESET_DDP, torch_version
from ezpz_nb.dist.wire import gather_objects
from ezpz_nb.frameworks.base import ReplicaAdapter
from ezpz_nb.frameworks.lookup import reduce_to_state, register
from ezpz_nb.state import rebuilding

_LOCK_SECONDS = 1.0
# For each reducer that was given its parameters in another order than the model's: that order.
_given_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
# For each wrapped module: the order of its first backward pass. After a fault, the reducer no longer tells.
_learned_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


@register
class DDP(ReplicaAdapter):
    package = "torch.nn.parallel"
    class_name = "DistributedDataParallel"
    backend_name = "ddp"
    inner_name = "module"

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        if with_recovery and torch_version() < (2, 3):
            _list_communication_hooks()

    def is_built(self) -> bool:
        return "process_group" in vars(self.item) and "parameters_to_ignore" in vars(self.item)

    def process_group(self) -> Any:
        return self.item.process_group

    def ignored_names(self) -> Collection[str]:
        return self.item.parameters_to_ignore

    def broadcasts_buffers(self) -> bool:
        return self.item.broadcast_buffers

    def keeps_replicas_equal(self) -> bool:
        return self.item.require_backward_grad_sync and not _communication_hooks(self.item)

    def gradient_buffer_bytes(self, device: Any) -> int:
        """Its buckets. A gradient that is a view of a bucket shows that bucket."""
        if "reducer" not in vars(self.item):
            return 0
        reduced = [each for each in self.parameters() if each.requires_grad and each.device == device]
        if self.item.gradient_as_bucket_view:
            reduced = [each for each in reduced if each.grad is None]
        return sum(each.numel() * each.element_size() for each in reduced)

    # Recovery

    def is_mid_iteration(self) -> bool:
        try:
            if RESET_DDP.on:
                self.item.reducer._check_reducer_finalized()
        except RuntimeError:
            return True
        return False

    def after_fault(self) -> None:
        self.item.require_backward_grad_sync = (
            True  # the fault may have come in the middle of an accumulation
        )
        # The last forward pass decides whether the next one broadcasts buffers, and ranks may differ in it.
        self.item.require_forward_param_sync = True

    def before_first_forward(self) -> None:
        # A rank that still expects the old backward pass would reduce gradients inside no_sync(), alone.
        if not self.item.require_backward_grad_sync:
            if RESET_DDP.on and not self.is_mid_iteration():
                self.item.reducer._rebuild_buckets()  # as this pass would, before their order is forgotten
            self.forget_backward()

    def forget_backward(self) -> None:
        """Forget a backward pass that never finished, as far as that takes no collective."""
        if RESET_DDP.on and torch_version() >= (2, 2):
            self.item._update_process_group(self.item.process_group)

    def reset_replica(self, has_updated: bool) -> bool:
        if not RESET_DDP.on:
            return False
        ddp = self.item
        has_begun_static_graph = getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)
        order = self.gradient_order() if has_updated else self.learned_order(ddp.module)
        own = (not ddp._has_rebuilt_buckets, has_begun_static_graph, has_updated, order)
        *flags, orders = zip(*gather_objects(own, ddp.process_group))
        may_change_buckets, has_begun_static_graph, has_updated = map(any, flags)
        if may_change_buckets and has_begun_static_graph and not has_updated:
            return False  # the fault came while it recorded its static graph, which it does only once
        can_reset_reducer = torch_version() >= (2, 2)
        if ddp.static_graph and not can_reset_reducer:
            return False
        if can_reset_reducer and not (may_change_buckets and self._learns_order()):
            self.forget_backward()
            return True
        # DDP's second forward pass broadcasts a new layout of buckets, which some ranks may have missed.
        has_order = has_updated or all(orders)
        if self.set_gradient_order(next(filter(None, orders), None) if has_order else None):
            return True
        if not can_reset_reducer:
            return not may_change_buckets and not self.is_mid_iteration()
        self.forget_backward()
        ddp.reducer._push_all_rebuilt_params()
        ddp.reducer._rebuild_buckets()
        self.forget_backward()  # so that it still learns the order of a real backward pass
        return True

    def retire(self) -> None:
        if ORDER_DDP.on:
            self.item.reducer._remove_autograd_hooks()

    # The order of gradients. On three or more ranks the last bits of a sum depend on it, and DDP takes the
    # order of its first rank.

    def _learns_order(self) -> bool:
        return self.item.static_graph or not self.item.find_unused_parameters

    @staticmethod
    def learned_order(module: Any) -> list[int] | None:
        return _learned_orders.get(module)

    def forget_order(self) -> None:
        _learned_orders.pop(self.item.module, None)

    def learn_order(self) -> bool:
        ddp = self.item
        if ddp.module in _learned_orders or not ORDER_DDP.on or "reducer" not in vars(ddp):
            return False
        if (
            self._learns_order()
            and any(ddp.reducer.get_backward_stats())
            and (order := self.gradient_order())
        ):
            _learned_orders[ddp.module] = order
        return ddp.module in _learned_orders

    def gradient_order(self) -> list[int] | None:
        ddp = self.item
        if learned := self.learned_order(ddp.module):
            return learned
        if not ORDER_DDP.on or "reducer" not in vars(ddp) or not self._learns_order():
            return None
        log, ready_times = _read_log(ddp), ddp.reducer.get_backward_stats()
        given = _given_orders.get(ddp.reducer)
        if log.get("has_rebuilt_buckets"):
            order = [int(index) for index in re.findall("[0-9]+", log["rebuilt_per_bucket_param_indices"])]
        elif given or not any(ready_times):
            return given
        else:  # the log is two steps behind
            order = sorted(range(len(ready_times)), key=lambda index: ready_times[index])
        return [given[index] for index in order] if given else order

    def set_gradient_order(self, order: list[int] | None) -> bool:
        ddp = self.item
        if not (ORDER_DDP.on and RESET_DDP.on) or "reducer" not in vars(ddp) or not self._can_make_reducer():
            return False
        count = len(ddp.reducer.get_backward_stats())
        if len(ddp._build_params_for_reducer()[0]) != count:  # some parameters have been frozen since
            return False
        fits = order is not None and sorted(order) == list(range(count)) and self._learns_order()
        ddp.reducer._remove_autograd_hooks()
        # They are deleted before the new ones are made, since their buckets are as large as the model.
        del ddp.reducer, ddp.logger
        self._make_reducer(order if fits else None)
        return True

    # Snapshots

    def reduce(self) -> Any:
        if not self._can_make_reducer():
            raise TypeError(
                "its DDP has a built-in hook that cannot be saved: keep its .module, and wrap that again"
            )
        attributes = {
            name: each for name, each in vars(self.item).items() if name not in ("reducer", "logger")
        }
        return reduce_to_state(self.item, attributes)

    def restore(self, state: dict[str, Any]) -> None:
        vars(self.item).update(state)
        self._follow_device()
        rebuilding.after_loading.append(self._make_reducer)

    def _follow_device(self) -> None:
        """Its `device` is this rank's already. The rank that saved it may have had another."""
        ddp = self.item
        ddp.device_type = ddp.device.type
        if ddp.device_ids:
            index = ddp.device.index  # None on the CPU
            ddp.device_ids = None if index is None else [index]
            ddp.output_device = index

    @classmethod
    def reduce_other(cls, value: Any) -> Any:
        kind = type(value)
        if kind.__name__ != "PowerSGDState":
            return NotImplemented
        state = {name: getattr(value, name) for name in kind.__slots__}  # its __getstate__ drops its group
        return rebuilding.allocate, (kind,), state, None, None, rebuilding.fill_attributes

    def _can_make_reducer(self) -> bool:
        """Whether a new reducer can be given the communication hook of the present one."""
        if not ORDER_DDP.on or "logger" not in vars(self.item):
            return True
        hook_name = _read_log(self.item).get("comm_hook", "")
        if not hook_name:
            return True
        return bool(_communication_hooks(self.item)) and "optim_in_backward" not in hook_name

    def _make_reducer(self, order: list[int] | None = None) -> None:
        """For a DDP that has none."""
        ddp, attributes = self.item, vars(self.item)
        hooks = list(_communication_hooks(ddp))
        state = {**attributes, "_has_rebuilt_buckets": False, "_static_graph_delay_allreduce_enqueued": False}
        if order:
            in_order = [[values[index] for index in order] for values in ddp._build_params_for_reducer()]
            attributes["_build_params_for_reducer"] = lambda: in_order
        # Recovery's hook on this method is passed by, since this is no new model.
        set_state = inspect.unwrap(DistributedDataParallel.__setstate__)
        try:
            set_state(ddp, state)
        finally:
            attributes.pop("_build_params_for_reducer", None)
        self.forget_order()
        if order:
            _given_orders[ddp.reducer] = _learned_orders[ddp.module] = order
            ddp.reducer._push_all_rebuilt_params()  # the next forward pass fixes the buckets in this order
        _communication_hooks(ddp).clear()
        for hook, hook_state in hooks:
            ddp.register_comm_hook(hook_state, hook)


def _read_log(ddp: Any) -> dict[str, Any]:
    """Return what the reducer has logged, or nothing if a backward pass that is stuck holds its lock.

    A stuck rank is saved on a side thread, and that must not get stuck too.
    """
    if threading.current_thread() is threading.main_thread():
        return ddp._get_ddp_logging_data()
    log: dict[str, Any] = {}
    reader = threading.Thread(target=lambda: log.update(ddp._get_ddp_logging_data()), daemon=True)
    reader.start()
    reader.join(_LOCK_SECONDS)
    return dict(log)


def _communication_hooks(ddp: Any) -> list[Any]:
    return vars(ddp).setdefault("_comm_hooks", []) if ORDER_DDP.on else []


def _list_communication_hooks() -> None:
    """Make a torch before 2.3 list a model's communication hooks, as later releases do."""
    original = DistributedDataParallel.register_comm_hook

    @functools.wraps(original)
    def register_and_list(ddp: Any, state: Any, hook: Any) -> None:
        original(ddp, state, hook)
        _communication_hooks(ddp).append((hook, state))

    DistributedDataParallel.register_comm_hook = register_and_list  # type: ignore[method-assign,assignment]
