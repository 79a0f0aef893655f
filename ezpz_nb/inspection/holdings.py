"""Lists the tensors of models and optimizers, as the user knows them and not as they are wrapped."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from ezpz_nb import frameworks
from ezpz_nb.compat.saved_tensors import plain_parts
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.frameworks import FlatParameter
from ezpz_nb.frameworks.parameters import join
from ezpz_nb.protocol.inspection import Region
from ezpz_nb.recovery import names, parts
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state import walking
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.walking import is_a
from ezpz_nb.views.text import format_count

OF_EVERY_MODULE = frozenset(vars(nn.Module()))  # the attributes that its constructor sets
_LAZY = (UninitializedParameter, UninitializedBuffer)
_DEPTH = 6  # of nested containers


class _Shapeless(Shard):
    """A tensor for which torch has no shape. It counts as one row of all its values."""

    def region(self) -> Region:
        return {"start": self.start, "size": self.shape, "flat": False}


def _shard_of(source: Any) -> Shard:
    if is_a(source, _LAZY):
        return _Shapeless(torch.empty(0, dtype=source.dtype, device=source.device), (0,), (0,))
    if is_a(source, torch.Tensor) and source.is_nested:
        return _Shapeless(source, (source.numel(),), (0,))
    return frameworks.shard_of(source)


def class_name(value: Any) -> str:
    """A scripted or traced module goes by the class that it was made from."""
    if is_a(value, torch.jit.ScriptModule):
        return f"scripted {value.original_name}"
    return type(value).__name__


@dataclass(frozen=True)
class NamedTensor:
    """Only its methods read the tensor, since that may run the code of a subclass."""

    name: str
    source: Any  # a tensor, a FlatParameter or a Shard
    role: str = "tensor"
    stage: int | None = None

    def value(self) -> Shard:
        return self.source if type(self.source) is Shard else _shard_of(self.source)

    def why_shapeless(self) -> str:
        """Say what it is, if it has no shape."""
        if is_a(self.source, _LAZY):
            return "uninitialized"
        if is_a(self.source, torch.Tensor) and self.source.is_nested:
            return f"nested, of {format_count(self.source.size(0))} tensors"
        return ""

    @property
    def trained(self) -> Any:
        """The tensor that an optimizer gets."""
        return self.source.trained if is_a(self.source, FlatParameter) else self.source

    def gradient(self) -> Shard | None:
        source = self.source
        if is_a(source, FlatParameter):
            return source.gradient()
        if type(source) is Shard or not source.requires_grad:
            return None
        if (adapter := frameworks.tensor_of(source)) and (gradient := adapter.gradient()):
            return gradient
        has_gradient = source.is_leaf or source.retains_grad  # torch warns if any other's is read
        return _shard_of(source.grad) if has_gradient and source.grad is not None else None


def _stages_of(value: Any) -> list[tuple[Any, int]]:
    model = frameworks.model_of(value)
    return model.stages() if model and model.is_built() else []


def is_model(value: Any) -> bool:
    if is_a(value, nn.Module):
        return not OF_EVERY_MODULE.isdisjoint(vars(value))  # its constructor has run
    return bool(_stages_of(value))


def is_optimizer(value: Any) -> bool:
    if is_a(value, torch.optim.Optimizer):
        return bool(vars(value))
    return frameworks.optimizer_of(value) is not None


def nested(optimizer: Any) -> list[Any]:
    """Return an optimizer, and those inside it if it is a wrapper."""
    found = [optimizer]
    while inner := [each for each in vars(found[-1]).values() if is_optimizer(each) and each not in found]:
        found.append(inner[0])
    return found


def innermost(optimizer: Any) -> Any:
    """Return the one that has this rank's state."""
    return nested(optimizer)[-1]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Prefer a wrapper's own groups, since those inside may have only this rank's parameters."""
    return vars(optimizer).get("param_groups") or innermost(optimizer).param_groups


class Holdings:
    """A model's stage, its optimizers and the wrapper that has sharded it are found among the variables."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        known = [value for _, value in names.variables(namespace)]
        known += [part.item for part in registry.living(parts.Part)]
        self.known = known  # the variables, and what they hold directly
        self._models = _distinct(filter(is_model, known))
        self._adapters = list(filter(None, map(frameworks.model_of, self._models)))
        known += [model.optimizer() for model in self._adapters]
        self._optimizers = _distinct(filter(is_optimizer, known))
        self._stages = {id(module): stage for model in self._models for module, stage in _stages_of(model)}
        self.parameters = frameworks.Parameters(self._models)

    def modules(self, model: Any) -> Iterator[tuple[str, Any, int | None]]:
        """Yield each module with its path and its stage. A wrapper has the path of what it wraps."""
        roots: list[tuple[Any, int | None]] = (
            [(model, None)] if is_a(model, nn.Module) else [*_stages_of(model)]
        )
        for root, root_stage in roots:
            stages = {"": root_stage}  # by path
            for path, module in frameworks.named_modules(root):
                inherited = stages.get(path, stages.get(path.rpartition(".")[0]))
                stages[path] = self._stages.get(id(module), inherited)
                yield path, module, stages[path]

    def of_model(self, model: Any) -> list[NamedTensor]:
        """A tied tensor is listed under each of its names."""
        found = []
        for path, module, stage in self.modules(model):
            for name, parameter in self.parameters.of_module(module).items():
                found.append(NamedTensor(join(path, name), parameter, "parameter", stage))
            for name, buffer in nn.Module.named_buffers(module, recurse=False, remove_duplicate=False):
                found.append(NamedTensor(join(path, name), buffer, "buffer", stage))
        return found

    def tensors_in(self, value: Any, name: str = "") -> Iterator[NamedTensor]:
        """List a tensor, a model or an optimizer's state, or those in nested dicts, lists and tuples."""
        for path, item in walking.walk(value, walking.items_of, _DEPTH, (name,)):
            prefix = walking.dotted(path)
            if is_a(item, torch.Tensor):
                role = "parameter" if is_a(item, nn.Parameter) else "tensor"
                yield NamedTensor(prefix, self.parameters.behind(item), role)
            elif is_model(item) or is_optimizer(item):
                for tensor in self.of_model(item) if is_model(item) else self.state_of(item):
                    yield replace(tensor, name=join(prefix, tensor.name)) if prefix else tensor

    def trained_by(self, optimizer: Any) -> list[NamedTensor]:
        if wrapper := self._flattening_wrapper(optimizer):  # its parameters are flat ones of its own
            models = [model.item for model in self._adapters if model.optimizer() is wrapper.item]
            return [each for model in models for each in self.of_model(model) if each.role == "parameter"]
        return [each for _, parameters in self._named(groups_of(optimizer)) for each in parameters]

    def state_of(self, optimizer: Any, only: Container[int] | None = None) -> list[NamedTensor]:
        """Each entry is named after its parameter, and sharded like it. `only` has the ids of sources."""
        inner = innermost(optimizer)
        if wrapper := self._flattening_wrapper(inner):
            return [NamedTensor(name, each, "state") for name, each in wrapper.flat_state(inner) or ()]
        found = []
        for trained, parameters in self._named(inner.param_groups):
            state = {
                key: each for key, each in inner.state.get(trained, {}).items() if is_a(each, torch.Tensor)
            }
            for parameter in parameters:
                if only is not None and id(parameter.source) not in only:
                    continue
                for key, values in state.items():
                    shard = parameter.source.cut(values) if is_a(parameter.source, FlatParameter) else None
                    found.append(
                        NamedTensor(f"{parameter.name}.{key}", shard or values, "state", parameter.stage)
                    )
        return found

    def storages_of_models(self) -> set[int]:
        """Return the keys of the storages of all known models' parameters and buffers."""
        tensors = [each.value().local for model in self._models for each in self.of_model(model)]
        return {storage_key(part.untyped_storage()) for each in tensors for part in plain_parts(each)}

    def optimizers_of(self, tensors: Iterable[NamedTensor]) -> list[Any]:
        own = {id(each.source) for each in tensors}
        return _distinct(
            innermost(optimizer)
            for optimizer in self._optimizers
            if any(id(each.source) in own for each in self.trained_by(optimizer))
        )

    def shards_state(self, optimizer: Any) -> bool:
        """Whether each rank has the state of other parameters."""
        return any(wrapper.shards_state() for wrapper in self._wrappers_around(optimizer))

    def _wrappers_around(self, optimizer: Any) -> list[frameworks.OptimizerAdapter]:
        inner = innermost(optimizer)
        wrappers = filter(None, map(frameworks.optimizer_of, (optimizer, *self._optimizers)))
        return [wrapper for wrapper in wrappers if innermost(wrapper.item) is inner]

    def _flattening_wrapper(self, optimizer: Any) -> frameworks.OptimizerAdapter | None:
        inner = innermost(optimizer)
        return next(
            (each for each in self._wrappers_around(inner) if each.flat_state(inner) is not None), None
        )

    def _named(self, groups: list[dict[str, Any]]) -> Iterator[tuple[Any, list[NamedTensor]]]:
        """Yield each of an optimizer's tensors, with the user's parameters that are in it."""
        for index, group in enumerate(groups):
            for position, trained in enumerate(group["params"]):
                unnamed = NamedTensor(f"group {index}.{position}", trained, "parameter")
                yield trained, self._by_trained.get(id(trained), [unnamed])

    @cached_property
    def _by_trained(self) -> dict[int, list[NamedTensor]]:
        """The parameters by the id of the tensor that an optimizer gets. The largest model names them."""
        found: dict[int, list[NamedTensor]] = {}
        seen = set()
        for tensors in sorted(map(self.of_model, self._models), key=len, reverse=True):
            for each in tensors:
                if id(each.source) not in seen:
                    seen.add(id(each.source))
                    found.setdefault(id(each.trained), []).append(each)
        return found


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in values}.values())
