"""Lists the tensors of models and optimizers, as the user knows them and not as they are wrapped."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ezpz_nb.compat import pipelining
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.compat.spellings import WRAPPED_MODULES
from ezpz_nb.inspection import deepspeed_private
from ezpz_nb.recovery import names, parts
from ezpz_nb.recovery.registry import registry
from ezpz_nb.transfer.shards import Flattened, Layouts, Shard, shard_of

OF_EVERY_MODULE = frozenset(vars(nn.Module()))  # the attributes that its constructor sets


@dataclass(frozen=True)
class Held:
    """One tensor. Only its methods read it, since that may run a subclass's code."""

    name: str
    source: Any  # a tensor, a Flattened or a Shard
    role: str = "tensor"
    stage: int | None = None

    def value(self) -> Shard:
        return self.source if type(self.source) is Shard else shard_of(self.source)

    def gradient(self) -> Shard | None:
        source = self.source
        if type(source) is Flattened:
            return source.cut(source.share.gradient())
        if type(source) is Shard or not source.requires_grad:
            return None
        if (of_zero := deepspeed_private.gradient(source)) is not None:
            return of_zero
        gradient = source.grad if source.is_leaf or source.retains_grad else None  # or torch warns
        return None if gradient is None else shard_of(gradient)


def is_a(value: Any, kind: Any) -> bool:
    """isinstance would run the code of a proxy."""
    return issubclass(type(value), kind)


def is_model(value: Any) -> bool:
    is_built = is_a(value, nn.Module) and not OF_EVERY_MODULE.isdisjoint(vars(value))
    return is_built or _is_stage(value) or _is_schedule(value)


def is_optimizer(value: Any) -> bool:
    return (is_a(value, torch.optim.Optimizer) and bool(vars(value))) or deepspeed_private.is_zero(value)


def _is_stage(value: Any) -> bool:
    return is_kind(value, *pipelining.STAGES) and "submod" in vars(value)


def _is_schedule(value: Any) -> bool:
    return is_kind(value, *pipelining.SCHEDULES)


def nested(optimizer: Any) -> list[Any]:
    """An optimizer, and those inside it if it is a wrapper such as ZeRO's or Accelerate's."""
    found = [optimizer]
    for outer in found:
        inner = (each for each in vars(outer).values() if is_optimizer(each) and each not in found)
        found += itertools.islice(inner, 1)
    return found


def innermost(optimizer: Any) -> Any:
    """The one that has this rank's state."""
    return nested(optimizer)[-1]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """A wrapper's own, if it has some, since those inside may have only this rank's parameters."""
    return vars(optimizer).get("param_groups") or innermost(optimizer).param_groups


class Holdings:
    """A model's stage, its optimizers and the wrapper that has sharded it are found among the variables."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        known = [value for _, value in names.variables(namespace)]
        known += [part.item for part in registry.living(parts.Part)]
        known += [vars(each).get("optimizer") for each in known if deepspeed_private.is_engine(each)]
        self._models = _distinct(filter(is_model, known))
        self._optimizers = _distinct(filter(is_optimizer, known))
        self._stages = {id(each.submod): each.stage_index for each in self._models if _is_stage(each)}
        self.layouts = Layouts(self._models)

    def modules(self, model: Any, path: str = "", stage: int | None = None) -> Iterator[tuple[str, Any, Any]]:
        """Yield each module with its path and stage. A wrapper has the path of what it wraps."""
        if not is_a(model, nn.Module):
            own = [
                each for value in vars(model).values() for each in (value if type(value) is list else [value])
            ]
            for each in [model] if _is_stage(model) else _distinct(filter(_is_stage, own)):
                yield from self.modules(each.submod, path, each.stage_index)
            return
        stage = self._stages.get(id(model), stage)
        yield path, model, stage
        wraps = is_a(model, nn.parallel.DistributedDataParallel) or deepspeed_private.is_engine(model)
        for name, child in nn.Module.named_children(model):
            is_same = name.endswith(WRAPPED_MODULES) or (wraps and name == "module")
            yield from self.modules(child, path if is_same else _join(path, name), stage)

    def of_model(self, model: Any) -> list[Held]:
        """A tied tensor is listed under each of its names."""
        found = []
        for path, module, stage in self.modules(model):
            own: dict[str, Any] = dict(self.layouts.flattened.get(id(module), {}))
            for name, each in nn.Module.named_parameters(module, "", False, False):
                if id(each) not in self.layouts.flat_parameters:
                    own.setdefault(name, self.layouts.behind(each))
            found += [Held(_join(path, name), each, "parameter", stage) for name, each in own.items()]
            buffers = nn.Module.named_buffers(module, "", False, False)
            found += [Held(_join(path, name), each, "buffer", stage) for name, each in buffers]
        return found

    def trained_by(self, optimizer: Any) -> list[Held]:
        if (zero := self._zero_around(optimizer)) is not None:  # its parameters are rows of its own
            engines = [each for each in self._models if vars(each).get("optimizer") is zero]
            return [held for each in engines for held in self.of_model(each) if held.role == "parameter"]
        return [held for _, own in self._named(groups_of(optimizer)) for held in own]

    def state_of(self, optimizer: Any, only: Container[int] | None = None) -> list[Held]:
        """Each entry is named after its parameter, and sharded like it. `only` has the ids of sources."""
        inner = innermost(optimizer)
        if (zero := self._zero_around(inner)) is not None:
            return [Held(name, each, "state") for name, each in deepspeed_private.state(zero, inner)]
        found = []
        for parameter, own in self._named(inner.param_groups):
            for held in (each for each in own if only is None or id(each.source) in only):
                for key, values in inner.state.get(parameter, {}).items():
                    if is_a(values, torch.Tensor):
                        cut = held.source.cut(values) if type(held.source) is Flattened else None
                        found.append(Held(f"{held.name}.{key}", cut or values, "state", held.stage))
        return found

    def _named(self, groups: list[dict[str, Any]]) -> Iterator[tuple[Any, list[Held]]]:
        """Yield each of an optimizer's tensors with the parameters in it."""
        for index, group in enumerate(groups):
            for position, each in enumerate(group["params"]):
                unnamed = Held(f"group {index}.{position}", each, "parameter")
                yield each, self._by_trained.get(id(each), [unnamed])

    def optimizers_of(self, tensors: Iterable[Held]) -> list[Any]:
        own = {id(held.source) for held in tensors}
        trainers = (
            each for each in self._optimizers if own & {id(held.source) for held in self.trained_by(each)}
        )
        return _distinct(map(innermost, trainers))

    def is_spread(self, optimizer: Any) -> bool:
        """Whether each rank has the state of other parameters."""
        inner = innermost(optimizer)
        return self._zero_around(inner) is not None or any(
            is_kind(each, "torch.distributed", "ZeroRedundancyOptimizer") and innermost(each) is inner
            for each in (optimizer, *self._optimizers)
        )

    def _zero_around(self, optimizer: Any) -> Any:
        """DeepSpeed's wrapper, if it has one."""
        inner = innermost(optimizer)
        wrappers = (each for each in self._optimizers if deepspeed_private.is_zero(each))
        return next((each for each in wrappers if innermost(each) is inner), None)

    @cached_property
    def _by_trained(self) -> dict[int, list[Held]]:
        """By the id of the tensor that an optimizer gets. The largest model gives the names."""
        found: dict[int, list[Held]] = {}
        seen = set()
        for model in sorted(map(self.of_model, self._models), key=len, reverse=True):
            for held in model:
                if id(held.source) not in seen:
                    seen.add(id(held.source))
                    trained = held.source.share.trained if type(held.source) is Flattened else held.source
                    found.setdefault(id(trained), []).append(held)
        return found


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in values}.values())
