"""FullyShardedDataParallel, which joins the parameters of each wrapped module into one flat parameter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from ezpz_nb.compat.abilities import READ_FSDP1, RESET_FSDP1
from ezpz_nb.frameworks.base import NO_RANKS, FlatParameter, ModelAdapter, RankSet, ranks_of
from ezpz_nb.frameworks.hooking import replaced_for
from ezpz_nb.frameworks.lookup import register
from ezpz_nb.frameworks.pretrained import generating_independently
from ezpz_nb.state import rebuilding
from ezpz_nb.state.shards import Shard


@register
class FullyShardedDataParallel(ModelAdapter):
    """Each wrapper answers for itself, and not for the wrappers inside it."""

    package = "torch.distributed.fsdp"
    class_name = "FullyShardedDataParallel"
    backend_name = "fsdp"
    inner_name = "_fsdp_wrapped_module"
    hook_packages = ("torch.distributed",)
    shards_parameters = True
    takes_gradients_in_forward = True

    def is_built(self) -> bool:
        return "training_state" in vars(self.item) and "params" in vars(self.item)

    def parameters(self) -> list[Any]:
        return list(self.item.parameters())

    def ranks(self) -> RankSet:
        is_hybrid = "HYBRID" in self.item.sharding_strategy.name  # its process_group has only the shards
        return ranks_of(dist.group.WORLD if is_hybrid else self.item.process_group)

    def replica_ranks(self) -> RankSet:
        """Hybrid sharding is taken to have its usual layout only if this rank shards among its neighbours."""
        size, rank = self.item.world_size, dist.get_rank()
        neighbours = frozenset(range(rank - rank % size, rank - rank % size + size))
        if (
            "HYBRID" not in self.item.sharding_strategy.name
            or ranks_of(self.item.process_group) != neighbours
        ):
            return NO_RANKS
        return frozenset(range(rank % size, dist.get_world_size(), size))

    def check_can_unwrap(self) -> None:
        READ_FSDP1.require()
        RESET_FSDP1.require()

    def flat_parameters(self) -> Iterable[FlatParameter]:
        if not (READ_FSDP1.on and RESET_FSDP1.on and self.item._handle):
            return ()
        is_split = self.item.sharding_strategy.name != "NO_SHARD" and self.item.world_size > 1
        placement = "Flat shard (FSDP1)" if is_split else "Replicate (FSDP1)"
        ranks = tuple(sorted(self.ranks()))
        flat = self.item._handle.flat_param
        own_shard = _own_shard(flat)
        originals = flat._params or [None] * len(flat._shapes)  # there are some only with use_orig_params
        found = {}
        for (name, module, _), shape, place, original in zip(
            flat._param_infos, flat._shapes, flat._shard_param_infos, originals
        ):
            start, offset = place.intra_param_start_idx or 0, place.offset_in_shard or 0
            values = own_shard.narrow(0, offset, place.numel_in_shard or 0)
            shard = Shard(values, tuple(shape), (start,), placement, True, ranks, is_split)
            if original is None:
                found[id(module), name] = _JoinedParameter(shard, [(module, name)], flat, flat, offset)
            else:
                found[id(module), name] = FlatParameter(shard, [(module, name)], original, flat)  # type: ignore[assignment]
        for tied in flat._shared_param_infos:
            found[id(tied.prim_module), tied.prim_param_name].places.append((tied.module, tied.param_name))
        return found.values()

    def after_loading_weights(self) -> None:
        self.reset()

    def can_unshard(self) -> bool:
        return True

    @contextmanager
    def unsharded(self, keeps_changes: bool) -> Iterator[None]:
        root = self.item
        passed_by = replaced_for(
            root.fsdp_modules(root), forward=_forward_inner, state_dict=_inner_state_dict
        )
        with (
            root.summon_full_params(root, writeback=keeps_changes),
            passed_by,
            generating_independently(root),
        ):
            yield

    def is_mid_iteration(self) -> bool:
        return self.item.training_state.name != "IDLE"

    def reset(self) -> bool:
        if not RESET_FSDP1.on:
            return False
        wrapper = self.item
        wrapper.training_state = type(wrapper.training_state).IDLE
        if wrapper._is_root is None:  # it has never run
            return True
        wrapper._post_backward_callback_queued = False
        wrapper._exec_order_data.handles_post_forward_order.clear()
        wrapper._exec_order_data.current_order_index = 0
        if wrapper._handle:
            _reset_flat_parameter(wrapper._handle)
        return True

    @classmethod
    def reduce_other(cls, value: Any) -> Any:
        # Its __getattr__ calls itself without end until the instance is filled, and pickle would call it.
        if type(value).__name__.endswith("FSDPDeviceHandle"):
            return rebuilding.allocate, (type(value),), vars(value), None, None, rebuilding.fill_attributes
        return NotImplemented


@dataclass(frozen=True, eq=False)
class _JoinedParameter(FlatParameter):
    """Without use_orig_params, the optimizer gets the flat parameter, and has one state for all in it."""

    offset: int = 0  # in this rank's shard of the flat parameter

    def gradient(self) -> Shard | None:
        accumulated = getattr(self.trained, "_saved_grad_shard", None)
        return self.cut(self.trained.grad if accumulated is None else accumulated)

    def cut(self, values: Any) -> Shard | None:
        if values is None or values.shape != _own_shard(self.trained).shape:
            return None
        return replace(self.shard, local=values.narrow(0, self.offset, len(self.shard.local)))


def is_flattened(tensor: Any) -> bool:
    """Whether a wrapper has taken this parameter. Only that wrapper knows which slice of it this rank has."""
    return "_fsdp_flattened" in vars(tensor)


def _forward_inner(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _inner_state_dict(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module.state_dict(*args, **kwargs)


def _own_shard(flat: Any) -> Any:
    return getattr(flat, "_local_shard", flat).detach()  # the first forward pass sets the attribute


def _reset_flat_parameter(handle: Any) -> None:
    flat = handle.flat_param
    if hooks := vars(flat).pop("_post_backward_hook_state", None):
        hooks[-1].remove()
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = False
    handle._needs_pre_backward_unshard = False
    handle._prefetched = False
    handle._post_forward_index = None
    flat._post_backward_called = False
    if handle.uses_sharded_strategy and not handle.is_sharded(flat):
        flat.grad = None  # it is the gradient of the whole parameter
    vars(flat).pop("_saved_grad_shard", None)
    handle.reshard(handle.uses_sharded_strategy)
    handle.post_reshard()
