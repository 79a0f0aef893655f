"""Pickles the objects of torch that are tied to their process: DDP, FSDP2, meshes, loaders and hooks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ezpz_nb.compat import c10d, ddp
from ezpz_nb.compat.abilities import SAVE_HOOKS

# What unpickling leaves for when a whole variable is there, since parts of it may refer to each other.
unfinished: list[Callable[[], None]] = []
_CONTRACT = "torch.distributed._composable.contract"
_KEYS = ("STATE_KEY", "REGISTRY_KEY")  # attributes of an FSDP2 module, whose names each process draws anew


def hooks_of(tensor: Any) -> dict[str, Any]:
    """The very dicts, by attribute, since the hooks' handles refer to them."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks") if SAVE_HOOKS.on else ()
    return {name: hooks for name in names if (hooks := getattr(tensor, name))}


def attributes_of(tensor: Any) -> dict[str, Any]:
    """Without the node of the graph that FullyShardedDataParallel holds from forward to backward."""
    return {name: each for name, each in vars(tensor).items() if name != "_post_backward_hook_state"}


def reduce_loader(loader: Any) -> Any:
    make, arguments, state, *rest = loader.__reduce_ex__(5)
    return make, arguments, {**state, "_iterator": None} if isinstance(state, dict) else state, *rest


def reduce_distributed(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, DistributedDataParallel):
        if not ddp.can_renew(value):
            raise TypeError(
                "its DDP has a built-in hook that cannot be saved: keep its .module, and wrap that again"
            )
        state = {name: each for name, each in vars(value).items() if name not in ("reducer", "logger")}
        return _blank, (kind,), state, None, None, _fill_ddp
    if issubclass(kind, torch.nn.Module) and hasattr(kind, "_get_fsdp_state"):
        return _reduce_sharded(value)
    if issubclass(kind, getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", ())):
        make, arguments, state, *_ = value.__reduce_ex__(5)
        kept = {name: each for name, each in state.items() if not name.endswith("hash")}
        return (
            make,
            arguments,
            {name: _by_group(each) if "dim_group" in name else each for name, each in kept.items()},
        )
    if kind.__name__ in ("Stream", "Event") and kind.__module__.startswith("torch"):
        if getattr(value, "stream_id", None) == 0 and value.device.type != "cpu":
            return getattr(torch, value.device.type).current_stream, ()  # the one that computes
        return kind, ()
    if kind.__name__.endswith("FSDPDeviceHandle"):  # until it is filled, its __getattr__ never ends
        return _blank, (kind,), vars(value), None, None, _fill
    if kind.__name__ == "PowerSGDState":  # its own __getstate__ drops its group
        return _blank, (kind,), {name: getattr(value, name) for name in kind.__slots__}, None, None, _fill
    return NotImplemented


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(value: Any, state: dict[str, Any]) -> None:
    for name, each in state.items():
        setattr(value, name, each)


def _fill_ddp(model: Any, state: dict[str, Any]) -> None:
    vars(model).update(state)
    unfinished.append(functools.partial(ddp.renew, model))


def _reduce_sharded(module: Any) -> Any:
    attributes = dict(vars(module))
    keyed = [attributes.pop(getattr(sys.modules[_CONTRACT], key), None) for key in _KEYS]
    registered = sys.modules["torch.distributed._composable_state"]._module_state_mapping[module]
    return _blank, (type(module),), (attributes, keyed, registered), None, None, _fill_sharded


def _fill_sharded(module: Any, state: tuple[dict[str, Any], list[Any], Any]) -> None:
    attributes, keyed, registered = state
    names = [getattr(sys.modules[_CONTRACT], key) for key in _KEYS]
    vars(module).update(attributes, **{name: each for name, each in zip(names, keyed) if each is not None})
    sys.modules["torch.distributed._composable_state"]._module_state_mapping[module] = registered


class _NameOf:
    """Unpickles as the name that a group has by then."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __reduce__(self) -> Any:
        return getattr, (self.group, "group_name")


def _by_group(names: Any) -> Any:
    if isinstance(names, (list, tuple)):
        return type(names)(map(_by_group, names))
    return next((_NameOf(group) for group in c10d.groups().values() if group.group_name == names), names)
