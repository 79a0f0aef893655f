"""Finds the adapter for a value, and answers the questions that go to all frameworks at once."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ezpz_nb.frameworks.base import (
    NO_RANKS,
    Adapter,
    FlatParameter,
    ModelAdapter,
    OptimizerAdapter,
    RankSet,
    TensorAdapter,
)
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.state import rebuilding
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.tensors import PLAIN_CLASSES
from ezpz_nb.state.walking import is_a

AdapterClass = TypeVar("AdapterClass", bound="type[Adapter]")

_adapters: list[type[Adapter]] = []
_tensor_adapters: list[type[TensorAdapter]] = []
_other_reducers: list[Callable[[Any], Any]] = []
_listeners: list[Callable[[type[Adapter]], None]] = []
# By the id of a class, since not every class can be hashed. The reference tells if the id has been reused.
_by_class: dict[int, tuple[weakref.ref[type], type[Adapter] | None]] = {}


def register(adapter: AdapterClass) -> AdapterClass:
    """A class decorator. Register an adapter before the objects that it answers for are made."""
    _adapters.append(adapter)
    if issubclass(adapter, TensorAdapter):
        _tensor_adapters.append(adapter)
    if "reduce_other" in vars(adapter):
        _other_reducers.append(adapter.reduce_other)
    _by_class.clear()
    for listener in _listeners:
        listener(adapter)
    return adapter


def for_each_adapter(listener: Callable[[type[Adapter]], None]) -> None:
    """Call it with every adapter, also with those that are registered later."""
    _listeners.append(listener)
    for adapter in list(_adapters):
        listener(adapter)


def adapter_for_class(kind: type) -> type[Adapter] | None:
    known = _by_class.get(id(kind))
    if known is None or known[0]() is not kind:
        known = (weakref.ref(kind), _find_adapter(kind))
        _by_class[id(kind)] = known
    return known[1]


def _find_adapter(kind: type) -> type[Adapter] | None:
    """If several of its bases have an adapter, the one that comes first in the class's own order counts."""
    for base in kind.__mro__:
        for adapter in _adapters:
            if base.__name__ == adapter.class_name and base.__module__.startswith(adapter.package):
                return adapter
    return None


def adapter_of(value: Any) -> Adapter | None:
    if is_a(value, torch.Tensor):
        return tensor_of(value)
    adapter = adapter_for_class(type(value))
    return adapter(value) if adapter else None


def model_of(value: Any) -> ModelAdapter | None:
    adapter = adapter_for_class(type(value))
    return adapter(value) if adapter and issubclass(adapter, ModelAdapter) else None


def optimizer_of(value: Any) -> OptimizerAdapter | None:
    adapter = adapter_for_class(type(value))
    return adapter(value) if adapter and issubclass(adapter, OptimizerAdapter) else None


def tensor_of(tensor: torch.Tensor) -> TensorAdapter | None:
    if type(tensor) in PLAIN_CLASSES and not vars(tensor):  # as nearly all are
        return None
    for adapter in _tensor_adapters:
        if adapter.recognizes(tensor):
            return adapter(tensor)
    return None


def unwrap_local(module: Any) -> Any:
    """Take off the wrappers that involve no other rank, such as the one from `torch.compile`."""
    while (model := model_of(module)) and not model.is_distributed and model.is_built():
        module = model.module()
    return module


def untracked_models(named_modules: Iterable[Any]) -> list[ModelAdapter]:
    modules = list(named_modules)
    kinds = [adapter for adapter in _adapters if issubclass(adapter, ModelAdapter)]
    return [kind(item) for kind in kinds for item in kind.find_untracked(modules)]


def shard_of(tensor: Any) -> Shard:
    """Say where this rank's part of a tensor, or of a FlatParameter, lies in the whole."""
    if is_a(tensor, FlatParameter):
        return tensor.shard
    adapter = tensor_of(tensor)
    return adapter.shard() if adapter else Shard.whole(tensor)


def shard_ranks(values: Iterable[Any]) -> set[RankSet]:
    """Return the distinct sets of ranks over which any of these tensors, models or optimizers is sharded."""
    adapters = filter(None, map(adapter_of, values))
    return {adapter.shard_ranks() for adapter in adapters} - {NO_RANKS}


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor with all its values here. Reading one that FSDP has freed would crash."""
    if type(tensor) not in PLAIN_CLASSES or tensor.is_meta:
        return False
    if (adapter := tensor_of(tensor)) and adapter.is_sharded:
        return False
    return tensor.layout != torch.strided or tensor.untyped_storage().nbytes() > 0


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether other ranks hold parts of its parameters."""
    if any(model.shards_parameters for model in filter(None, map(model_of, module.modules()))):
        return True
    return any(tensor.is_sharded for tensor in filter(None, map(tensor_of, module.parameters())))


def is_framework_hook(hook: Any) -> bool:
    function = getattr(hook, "func", getattr(hook, "hook", hook))  # inside a partial, or torch's own wrapper
    packages = tuple(package for adapter in _adapters for package in adapter.hook_packages)
    return str(getattr(function, "__module__", "")).startswith(packages)


def attribute_prefixes() -> tuple[str, ...]:
    """Return the beginnings of the names of the attributes that frameworks set on modules."""
    return tuple(prefix for adapter in _adapters for prefix in adapter.attribute_prefixes)


def reduce(value: Any) -> Any:
    """Act as a snapshot's `reducer_override`: the object is rebuilt as it is, in its framework."""
    adapter = adapter_for_class(type(value))
    if adapter and (reduced := adapter(value).reduce()) is not NotImplemented:
        return reduced
    for reducer in _other_reducers:
        if (reduced := reducer(value)) is not NotImplemented:
            return reduced
    return NotImplemented


def reduce_for_transfer(value: Any) -> Any:
    """Act as the `reducer_override` of a push or a pull, for objects that are no modules or tensors."""
    adapter = adapter_for_class(type(value))
    if adapter and issubclass(adapter, ProcessBound):
        return adapter(value).reduce_for_transfer()
    return NotImplemented


def _bound_to_process() -> list[type[ProcessBound]]:
    return [adapter for adapter in _adapters if issubclass(adapter, ProcessBound)]


def get_settings() -> dict[str, Any]:
    """Return what frameworks keep in the process, as plain values."""
    adapters = _bound_to_process()
    prefixes = tuple(prefix for adapter in adapters for prefix in adapter.environment_prefixes)
    settings = {"environment": {name: each for name, each in os.environ.items() if name.startswith(prefixes)}}
    for adapter in adapters:
        settings.update(adapter.get_settings())
    return settings


def set_settings(settings: dict[str, Any]) -> None:
    os.environ.update(settings.get("environment", {}))
    for adapter in _bound_to_process():
        adapter.set_settings(settings)


def reduce_to_state(item: Any, state: Any) -> Any:
    """For `Adapter.reduce`: a blank instance is made, and the adapter's `restore` gets this state."""
    return rebuilding.allocate, (type(item),), state, None, None, restore


def restore(item: Any, state: Any) -> None:
    adapter = adapter_of(item)
    if adapter is None:
        raise TypeError(f"no framework knows how to rebuild a {type(item).__name__}")
    adapter.restore(state)
