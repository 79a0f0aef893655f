"""The private state of FullyShardedDataParallel: its half-done iteration, and its flat parameters."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ezpz_nb.compat.abilities import READ_FSDP1, RESET_FSDP1


def is_wrapper_built(wrapper: Any) -> bool:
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
