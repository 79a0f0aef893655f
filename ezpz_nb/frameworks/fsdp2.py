"""`fully_shard`, which changes a module in place. Its parameters become DTensors: see `dtensor.py`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ezpz_nb.compat.abilities import RESET_FSDP, UNSHARD, UNWRAP, torch_version
from ezpz_nb.dist import world
from ezpz_nb.frameworks.base import NO_RANKS, Adapter, ModelAdapter, RankSet
from ezpz_nb.frameworks.hooking import replaced_for, skip
from ezpz_nb.frameworks.lookup import adapter_for_class, model_of, reduce_to_state, register, shard_of
from ezpz_nb.frameworks.pretrained import generating_independently
from ezpz_nb.state.tensors import local

# What FSDP's objects hold only between the start of a forward pass and the end of its backward pass.
_WITHIN_AN_ITERATION = {
    "iter_forward_root",
    "post_backward_final_callback_queued",
    "post_forward_order",
    "all_gather_state",
    "reduce_scatter_state",
    "reduce_scatter_states",
    "_modules_to_run_forward",
    "_post_forward_indices",
    "_reshard_after_forward_event",
    "_all_gather_result",
    "_all_reduce_state",
    "_partial_reduce_output",
    "_post_reduce_event",
}


@register
class FullyShard(ModelAdapter):
    package = "torch.distributed"  # the class has moved between releases
    class_name = "FSDPModule"
    backend_name = "fsdp"
    hook_packages = ("torch.distributed",)
    attribute_prefixes = ("__composable_api_state_key", "__composable_api_registry_key")
    shards_parameters = True
    is_tracked = False  # no instance is ever made: fully_shard swaps the class of an existing module

    @property
    def inner_name(self) -> str | None:  # type: ignore[override]
        """The module may itself be a wrapper, such as a compiled or checkpointed block."""
        return getattr(adapter_for_class(self.original_class()), "inner_name", None)

    def shard_ranks(self) -> RankSet:
        return NO_RANKS  # its DTensors say which ranks hold them

    def gathered_parameters(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        if not RESET_FSDP.on:
            return ()
        gathered = [each for each in _parameters_of(self.item) if hasattr(each, "_unsharded_param")]
        pairs = [(each._unsharded_param, each.sharded_param) for each in gathered]
        # With a number for reshard_after_forward, the module shows a larger shard after its forward pass.
        for each in gathered if UNSHARD.on else ():
            if (larger := getattr(each, "_sharded_post_forward_param", None)) is not None:
                pairs.append((larger, each.sharded_param))
        return pairs

    def after_loading_weights(self) -> None:
        self.item.reshard()

    def can_unshard(self) -> bool:
        return True

    @contextmanager
    def unsharded(self, keeps_changes: bool) -> Iterator[None]:
        modules = _sharded_modules(self.item)
        with self._gathered(modules), generating_independently(self.item):
            parameters = [each for module in modules for each in _parameters_of(module) if keeps_changes]
            copies = [_GatheredCopy(each._unsharded_param, each.sharded_param) for each in parameters]
            try:
                yield
            finally:
                for each in copies:
                    each.keep_changes()

    def evaluating(self) -> AbstractContextManager[None]:
        return self._gathered([self.item])

    @contextmanager
    def _gathered(self, modules: list[Any]) -> Iterator[None]:
        """Hold the parameters of these modules whole, and afterwards leave all of them sharded."""
        RESET_FSDP.require()
        UNSHARD.require()
        root = self.item._get_fsdp_state()
        all_modules = _sharded_modules(self.item)
        if len(all_modules) > 1:
            root._lazy_init()  # otherwise the first block to run takes itself for the root
        groups = _groups_of(all_modules)
        # FSDP prefetches for a backward pass in the order of all forward passes since the last one. Those of
        # this block must not count, since their number may differ between ranks.
        lengths = [len(order) for order in _forward_orders(root, groups)]
        try:
            with replaced_for(_groups_of(modules), _to_sharded=skip, _to_sharded_post_forward=skip):
                for module in modules:
                    module.unshard()
                yield
        except BaseException:
            if self.is_mid_iteration() and not world.is_held():  # a notebook resets it after the repair
                self.reset()
            raise
        finally:
            for group in groups:
                group._to_sharded()
            for order, length in zip(_forward_orders(root, groups), lengths):
                del order[length:]

    def data_parallel_dimensions(self) -> Iterable[tuple[torch.Tensor, int]]:
        RESET_FSDP.require()
        return [(each.sharded_param, each.mesh_info.mesh.ndim) for each in _parameters_of(self.item)]

    def original_class(self) -> type:
        return type(self.item).__bases__[-1]  # the new class derives from FSDPModule and the original

    def check_can_unwrap(self) -> None:
        UNWRAP.require()

    @classmethod
    def find_untracked(cls, named_modules: Iterable[Any]) -> list[Any]:
        """Return the outermost sharded modules that have run."""
        if not RESET_FSDP.on:  # then their reset fails, and the user is told
            return [module for module in named_modules if isinstance(model_of(module), cls)]
        sharded = [module for module in list(_states_by_module()) if hasattr(module, "_get_fsdp_state")]
        return [module for module in sharded if module._get_fsdp_state()._is_root]

    def is_mid_iteration(self) -> bool:
        if not RESET_FSDP.on:
            return False
        context = self.item._get_fsdp_state()._state_ctx
        return context.iter_forward_root is not None or context.post_backward_final_callback_queued

    def reset(self) -> bool:
        """This also drops the gradients that have not been reduced and scattered yet."""
        if not RESET_FSDP.on:
            return False
        state = self.item._get_fsdp_state()
        if state._is_root:  # it is None for a model that has not run, on which torch's own call fails
            if hasattr(self.item, "reset_iter_state"):
                self.item.reset_iter_state()
            else:
                _reset_by_hand(state)
        for module in self.item.modules():
            for parameter in _parameters_of(module) if hasattr(module, "_get_fsdp_state") else ():
                if "unsharded_accumulated_grad" in vars(parameter):  # later releases have a property
                    parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
        return True

    def reduce(self) -> Any:
        attributes = dict(vars(self.item))
        keyed = [attributes.pop(name, None) for name in _keyed_attributes()]
        return reduce_to_state(self.item, (attributes, keyed, _states_by_module()[self.item]))

    def restore(self, state: tuple[dict[str, Any], list[Any], Any]) -> None:
        attributes, keyed, fsdp_state = state
        vars(self.item).update(attributes)
        for name, value in zip(_keyed_attributes(), keyed):
            if value is not None:
                vars(self.item)[name] = value
        _states_by_module()[self.item] = fsdp_state


@register
class HybridMeshInfo(Adapter):
    package = "torch.distributed"
    class_name = "HSDPMeshInfo"

    def move_to_this_rank(self, saved_on: int) -> None:
        self.item.replicate_mesh_rank = self.item.replicate_process_group.rank()


def _keyed_attributes() -> list[str]:
    """Return the names of two attributes of a sharded module. Each process draws them at random."""
    contract = sys.modules["torch.distributed._composable.contract"]
    return [contract.STATE_KEY, contract.REGISTRY_KEY]


def _states_by_module() -> Any:
    module = sys.modules.get("torch.distributed._composable_state")
    return module._module_state_mapping if module else {}


def _parameter_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if torch_version() >= (2, 12) else [state._fsdp_param_group]
    return [group for group in groups if group]


def _parameters_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = _parameter_groups(state) if state else []
    return [parameter for group in groups for parameter in group.fsdp_params]


def _sharded_modules(root: Any) -> list[Any]:
    return [module for module in root.modules() if isinstance(model_of(module), FullyShard)]


def _groups_of(modules: list[Any]) -> list[Any]:
    return [group for module in modules for group in _parameter_groups(module._get_fsdp_state())]


def _forward_orders(root: Any, groups: list[Any]) -> list[list[Any]]:
    shared = getattr(root._comm_ctx, "post_forward_order", [])  # a model has none until it first runs
    return [shared, *(group._post_forward_indices for group in groups)]


class _GatheredCopy:
    """This rank's shard of a parameter, and the same block of the gathered parameter."""

    def __init__(self, gathered: torch.Tensor, sharded: torch.Tensor) -> None:
        self._gathered, self._sharded = gathered, sharded
        self._shard = shard_of(sharded)
        self._first_version = sharded._version
        is_plain = type(local(gathered)) is type(self._shard.local) is torch.Tensor
        # If an accelerator's collective was aborted, the copy has wrong values from the start.
        self._is_sound = is_plain and self._shard.start is not None and not self._changes()[1].any()

    def _changes(self) -> tuple[torch.Tensor, torch.Tensor]:
        own = self._shard.local
        block = tuple(slice(start, start + size) for start, size in zip(self._shard.start or (), own.shape))
        values = local(self._gathered)[block].to(own.device)
        return values, ~torch.isclose(values, own.to(values.dtype), rtol=0, atol=0, equal_nan=True)

    def keep_changes(self) -> None:
        """Copy only the values that differ, since the gathered ones may have fewer bits."""
        has_been_stepped = self._sharded._version != self._first_version
        if self._is_sound and not has_been_stepped:
            values, is_changed = self._changes()
            if is_changed.any():
                own = local(self._sharded)
                own.copy_(torch.where(is_changed, values.to(own.dtype), own))


def _reset_by_hand(root_state: Any) -> None:
    """torch 2.6 to 2.12 have no call for this."""
    communication = root_state._comm_ctx
    for name, stream in vars(communication).items():
        if name.endswith("_stream"):  # the buffers that are dropped below may be in use there
            root_state._device_handle.current_stream().wait_stream(stream)
    states = root_state._state_ctx.all_states
    groups = [group for state in states for group in _parameter_groups(state)]
    for holder in (communication, root_state._state_ctx, *states, *groups):
        for name in _WITHIN_AN_ITERATION & vars(holder).keys():
            value = getattr(holder, name)
            empty = type(value)() if isinstance(value, (list, set, dict, bool)) else None
            setattr(holder, name, empty)
    for holder in (*states, *groups):
        holder._training_state = type(holder._training_state).IDLE
    for group in groups:
        group.reshard()
