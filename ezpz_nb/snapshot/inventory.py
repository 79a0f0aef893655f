"""Finds the models, optimizers and other training state that a rank holds, and gives each a name.

A save and a `restore --into` search alike, so a name means the same object in both.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import lr_scheduler

from ezpz_nb import frameworks
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.frameworks.base import Slot
from ezpz_nb.frameworks.parameters import is_constructed, join, unsaved_buffers
from ezpz_nb.recovery.registry import registry
from ezpz_nb.snapshot import paths
from ezpz_nb.snapshot.paths import Path
from ezpz_nb.state import code
from ezpz_nb.state.walking import are_atoms, attributes_of, is_a, is_atom
from ezpz_nb.system.imports import is_users

_DEEPEST = 24
_SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
Locals = Mapping[str, Mapping[str, Any]]  # of the functions that are running or were cut off, by their names


@dataclass
class Held:
    item: Any
    names: list[str] = field(default_factory=list)  # the best first

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass
class Weights(Held):
    """A model, or parameters that belong to none."""

    tensors: dict[str, Any] = field(default_factory=dict)  # tensors and FlatParameters, by their names in it
    caches: set[str] = field(default_factory=set)  # the buffers that a `state_dict` leaves out


@dataclass
class Optimizer(Held):
    inner: Any = None  # the one that has this rank's state
    slots: list[Slot] = field(default_factory=list)
    problem: str = ""  # why its state cannot be named


@dataclass
class Stateful(Held):
    """A scheduler, a scaler, or something else that gives its state as plain values."""

    get: Callable[[], Any] = dict
    put: Callable[[Any], object] = id
    is_scheduler: bool = False


class Inventory:
    def __init__(self, variables: Mapping[str, Any], frames: Locals | None = None) -> None:
        # The tensors outside models and optimizers that have public names.
        self.tensors: dict[str, torch.Tensor] = {}
        self.stages: list[int] = []  # of pipelines
        self._paths: dict[int, tuple[Any, list[Path]]] = {}  # of each object with training state, by its id
        for name, value in variables.items():
            self._search(paths.of_variable(name), value, with_tensors=True)
        for function, values in (frames or {}).items():
            for name, value in values.items():
                self._search((*paths.of_variable(function), (paths.CLOSURE, name)), value, with_tensors=False)

        items = [item for item, _ in self._paths.values()]
        modules = [item for item in items if is_a(item, torch.nn.Module)]
        self.parameters = frameworks.Parameters()
        for module in modules:
            with contextlib.suppress(Exception):
                self.parameters.add(module)
        self.weights: list[Weights] = []
        self.stateful: list[Stateful] = []
        for item in items:
            with contextlib.suppress(Exception):
                self.weights += [self._weights_of(item)] if is_a(item, torch.nn.Module) else []
                self.stateful += _stateful(item, self._names(item))
        self.optimizers = self._optimizers([item for item in items if _is_optimizer(item)])
        self.weights += self._parameters_of_no_model()
        self.histories = [Held(item, self._names(item)) for item in items if _is_history(item)]

    def trained_objects(self) -> set[int]:
        """Return the ids of the parameters and optimizers that are held, directly or by a scheduler."""
        found = [tensor for weights in self.weights for tensor in weights.tensors.values()]
        found += [each.item for each in self.optimizers]
        found += [vars(each.item).get("optimizer") for each in self.stateful if _is_scheduler(each.item)]
        return {id(each.trained if is_a(each, frameworks.FlatParameter) else each) for each in found}

    def _search(self, start: Path, value: Any, with_tensors: bool) -> None:
        waiting, seen = collections.deque([(start, value)]), {}
        while waiting:
            path, item = waiting.popleft()
            if is_a(item, torch.Tensor):
                if with_tensors and paths.is_direct(path):
                    self.tensors[paths.dotted(path)] = item
                continue
            with contextlib.suppress(Exception):  # an object that is half built must not cost the others
                if _has_training_state(item):
                    self._paths.setdefault(id(item), (item, []))[1].append(path)
                if id(item) not in seen and len(path) < _DEEPEST:
                    seen[id(item)] = item
                    children = self._children(item)
                    waiting += [((*path, step), child) for step, child in children if not is_atom(child)]

    def _children(self, value: Any) -> paths.Children:
        kind = type(value)
        if kind in paths.SEQUENCES or kind is dict:
            return [] if are_atoms(value.values() if kind is dict else value) else paths.children(value)
        if _is_optimizer(value) or _is_scheduler(value):
            return []
        if (model := frameworks.model_of(value)) and model.is_built():
            if stages := model.stages():
                self.stages += [index for _, index in stages]
                return [((paths.KEY, f"stage{index}"), module) for module, index in stages]
            if model.update_method:
                owned = [(name, vars(value).get(name)) for name in ("optimizer", "lr_scheduler")]
                return [((paths.SUBMODULE, name), each) for name, each in owned] + paths.children(value)
        if kind is types.GeneratorType and value.gi_frame:
            return [((paths.CLOSURE, name), each) for name, each in value.gi_frame.f_locals.items()]
        if issubclass(kind, (type, types.ModuleType)):
            is_own = code.is_from_cells(value) or (is_users(value) and value.__name__ != "__main__")
            names = [name for name in (vars(value) if is_own else ()) if not name.startswith("__")]
            return [((paths.GLOBAL, name), vars(value)[name]) for name in names]
        return paths.children(value)

    def _names(self, *items: Any) -> list[str]:
        """A name that leads through private attributes, a model or code is used only if there is no other."""
        found = [path for item in items if id(item) in self._paths for path in self._paths[id(item)][1]]
        found.sort(key=lambda path: (not paths.is_direct(path), not paths.is_public(path), len(path)))
        chosen = list(filter(paths.is_direct, found)) or found[:1]
        return list(dict.fromkeys(map(_spell, chosen)))

    def _weights_of(self, model: torch.nn.Module) -> Weights:
        weights = Weights(model, self._names(model))
        for path, module in frameworks.named_modules(model, with_repeats=True):
            for name, parameter in self.parameters.of_module(module).items():
                weights.tensors.update(_with_inner_tensors(join(path, name), parameter))
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                parts = dict(_with_inner_tensors(join(path, name), buffer))
                weights.tensors.update(parts)
                if name in unsaved_buffers(module):
                    weights.caches.update(parts)
        return weights

    def _optimizers(self, items: Iterable[Any]) -> list[Optimizer]:
        """An optimizer and its wrappers count as one, which has all their names."""
        layers: dict[int, list[Any]] = {}  # by the id of the innermost
        for item in items:
            layers.setdefault(id(_inner(_without_delegates(item))), []).append(item)
        found = []
        for alike in layers.values():
            unwrapped = list(map(_without_delegates, alike))
            outer = next(filter(frameworks.optimizer_of, unwrapped), unwrapped[0])
            optimizer = Optimizer(outer, self._names(*alike), _inner(outer))
            try:
                optimizer.slots = self.parameters.slots(outer)
            except (NotImplementedError, AttributeError) as error:  # the second, from an unknown release
                optimizer.problem = str(error)
            found.append(optimizer)
        return found

    def _parameters_of_no_model(self) -> list[Weights]:
        in_models = {id(each) for weights in self.weights for each in weights.tensors.values()}
        trained = {id(slot.parameter) for optimizer in self.optimizers for slot in optimizer.slots}
        found: dict[int, Weights] = {}
        for name, tensor in self.tensors.items():
            is_parameter = id(tensor) in trained or is_a(tensor, torch.nn.Parameter)
            if is_parameter and id(self.parameters.behind(tensor)) not in in_models:
                found.setdefault(id(tensor), Weights(tensor, [], {"": tensor})).names.append(name)
        for optimizer in self.optimizers:
            unnamed = {
                str(index): slot.parameter
                for index, slot in enumerate(optimizer.slots)
                if id(slot.parameter) not in in_models and id(slot.parameter) not in found
            }
            if unnamed:
                found[id(optimizer)] = Weights(None, [f"{name}.params" for name in optimizer.names], unnamed)
        return list(found.values())


def _spell(path: Path) -> str:
    """What a model holds besides its weights is set apart, so that `model.` begins only their names."""
    for index, (kind, _) in enumerate(path):
        if kind == paths.SUBMODULE:
            return f"vars({paths.dotted(path[:index])}).{paths.dotted(path[index:])}"
    return paths.dotted(path)


def variable_of(name: str) -> str:
    return name.removeprefix("vars(").partition(".")[0].removesuffix(")")


def _with_inner_tensors(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """A frozen subclass that wraps other tensors, as a quantised weight does, is named by those."""
    is_wrapper = hasattr(type(tensor), "__tensor_flatten__") and not frameworks.tensor_of(tensor)
    if is_wrapper and not tensor.requires_grad:
        for part in tensor.__tensor_flatten__()[0]:
            yield from _with_inner_tensors(f"{name}.{part}", getattr(tensor, part))
    else:
        yield name, tensor


def _is_optimizer(value: Any) -> bool:
    if frameworks.optimizer_of(value):
        return bool(vars(value))
    return is_a(value, torch.optim.Optimizer) and "param_groups" in vars(value)


def _without_delegates(optimizer: Any) -> Any:
    while (adapter := frameworks.optimizer_of(optimizer)) and adapter.delegate() is not None:
        optimizer = adapter.delegate()
    return optimizer


def _inner(optimizer: Any) -> Any:
    adapter = frameworks.optimizer_of(optimizer)
    return adapter.inner() if adapter else optimizer


def _is_history(value: Any) -> bool:
    return is_kind(value, "ezpz_nb.history.run", "History")


def _is_backend(value: Any) -> bool:
    return is_kind(value, "ezpz_nb.backends.base", "Backend")


def _is_scheduler(value: Any) -> bool:
    """Those of timm and DeepSpeed do not derive from torch's."""
    kind = type(value)
    if issubclass(kind, _SCHEDULERS):
        return True
    if not hasattr(kind, "load_state_dict") or not hasattr(kind, "step"):
        return False
    has_name = any(word in kind.__name__ for word in ("LR", "Scheduler", "OneCycle"))
    return has_name and "optimizer" in attributes_of(value)


def _has_state_dict(value: Any) -> bool:
    if _is_scheduler(value) or is_kind(value, "torch.", "GradScaler"):
        return bool(vars(value))
    return registry.find(value, is_synced=True) is not None and not is_a(value, torch.nn.Module)


def _has_training_state(value: Any) -> bool:
    if type(value) in (dict, *paths.SEQUENCES):
        return False
    if is_a(value, torch.nn.Module):
        return is_constructed(value)
    return _is_optimizer(value) or _has_state_dict(value) or _is_history(value) or _is_backend(value)


def _attributes(holder: Any, keys: Iterable[str]) -> dict[str, Any]:
    return {key: vars(holder)[key] for key in keys}


def _stateful(item: Any, names: list[str]) -> Iterator[Stateful]:
    if _is_backend(item):
        yield Stateful(item, names, item._counts, item._set_counts)
    elif _has_state_dict(item):
        yield Stateful(item, names, item.state_dict, item.load_state_dict, _is_scheduler(item))
    elif is_a(item, torch.nn.Module):
        if (model := frameworks.model_of(item)) and model.is_built():
            for label, holder, keys in model.counters():
                get = functools.partial(_attributes, holder, keys)
                own_names = [join(name, label) for name in names] if label else names
                yield Stateful(holder, own_names, get, vars(holder).update)
        for path, module in frameworks.named_modules(item):
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                inner_names = [join(join(name, path), "extra_state") for name in names]
                yield Stateful(module, inner_names, module.get_extra_state, module.set_extra_state)
