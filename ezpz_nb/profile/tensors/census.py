"""Finds the storages that are alive and what each is for. It allocates nothing and waits for no device."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ezpz_nb import frameworks
from ezpz_nb.compat.saved_tensors import graph_tensors, plain_parts
from ezpz_nb.dist import accelerator
from ezpz_nb.profile.tensors.kinds import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, OTHER, PARAMETERS
from ezpz_nb.state import walking
from ezpz_nb.state.tensors import PLAIN_CLASSES

_STATE_DEPTH = 3  # an optimizer may keep its tensors in lists and dicts

NamedModules = list[tuple[str, nn.Module]]


class Use(NamedTuple):
    tensor: torch.Tensor
    kind: int
    module: str = ""  # the name of the module that it belongs to, if it is training state


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """A tensor that has no memory of its own to show, such as a lazy parameter, gives none."""
    try:
        if type(tensor) in PLAIN_CLASSES and tensor.layout is torch.strided:
            return [tensor.untyped_storage()]
        return [part.untyped_storage() for part in plain_parts(tensor)]
    except Exception:  # a subclass may raise anything
        return []


def allocator_count(device: torch.device, name: str = "memory_allocated") -> int | None:
    """Return None if the device's allocator keeps no such count."""
    if not accelerator.is_accelerator(device.type):
        return None
    try:
        return int(accelerator.memory_function(device, name)(device))
    except (AttributeError, RuntimeError):
        return None


def live_objects() -> list[Any]:
    """Return all tensors, modules and optimizers that Python knows of."""
    classes = set(map(id, _with_subclasses([torch.Tensor, nn.Module, Optimizer])))
    # No other thread may run while the list of all objects exists. The list refers to any tuple that such a
    # thread is still filling, and Python would then fail to resize that tuple. So these three steps are lazy,
    # and one call runs them all without any bytecode between.
    everything: list[Any] = []
    fill = map(everything.extend, map(gc.get_objects, [None]))
    choose = itertools.compress(everything, map(classes.__contains__, map(id, map(type, everything))))
    empty = map(list.clear, [everything])
    try:
        return list(itertools.chain(fill, choose, empty))[1:-1]
    finally:
        everything.clear()  # it holds itself, and so would keep every object alive


def _with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for each in classes:
        yield each
        yield from _with_subclasses(type.__subclasses__(each))


def outermost_modules(objects: Iterable[Any]) -> list[nn.Module]:
    modules = [each for each in objects if walking.is_a(each, nn.Module)]
    inner: set[int] = set()
    for module in modules:
        with contextlib.suppress(Exception):  # it may be half built
            inner.update(map(id, nn.Module.children(module)))
    return [module for module in modules if id(module) not in inner]


def modules_by_path(model: nn.Module) -> NamedModules:
    """The model and any wrappers around it have the empty path."""
    try:
        return list(frameworks.named_modules(model))
    except Exception:  # it is half built, or holds itself
        return [("", model)]


def uses_in_model(named_modules: NamedModules) -> list[Use]:
    """Buffers count as parameters, and so do the whole copies that a sharded model gathers."""
    uses = []
    owners: dict[int, str] = {}  # a tied parameter belongs to the first module that has it
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for name, module in named_modules:
        with contextlib.suppress(Exception):  # a module may be half built
            for parameter in nn.Module.parameters(module, recurse=False):
                uses += _parameter_uses(parameter, owners.setdefault(id(parameter), name))
            uses += [Use(buffer, PARAMETERS, name) for buffer in nn.Module.buffers(module, recurse=False)]
            if adapter := frameworks.model_of(module):
                pairs += adapter.gathered_parameters()
    for gathered, shard in pairs:
        owner = owners.get(id(shard)) or owners.get(id(gathered), "")
        uses += _parameter_uses(gathered, owner) + _parameter_uses(shard, owner)
    return uses


def uses_in_optimizer(optimizer: Optimizer) -> list[Use]:
    uses = []
    for group in vars(optimizer).get("param_groups", ()):
        for parameter in group["params"]:
            uses += _parameter_uses(parameter, "")
    for _, tensors in optimizer_state(optimizer):
        uses += [Use(tensor, OPTIMIZER_STATE) for tensor in tensors]
    return uses


def optimizer_state(optimizer: Optimizer) -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Yield each parameter with the tensors that the optimizer keeps for it."""
    state = vars(optimizer).get("state")
    for parameter, own in list(state.items()) if isinstance(state, dict) else ():
        values = walking.walk(own, walking.items_of, _STATE_DEPTH)
        yield parameter, [value for _, value in values if walking.is_a(value, torch.Tensor)]


def _parameter_uses(parameter: torch.Tensor, module: str) -> list[Use]:
    uses = [Use(parameter, PARAMETERS, module)]
    if parameter.is_leaf and parameter.grad is not None:
        uses.append(Use(parameter.grad, GRADIENTS, module))
    return uses


def uses_of_tensor(tensor: torch.Tensor, seen_nodes: set[Any]) -> list[Use]:
    """The tensor, with its gradient or all that its graph keeps alive."""
    try:
        if tensor.grad_fn is not None:
            return [Use(each, ACTIVATIONS) for each in (tensor, *graph_tensors(tensor, seen_nodes))]
        if isinstance(tensor, nn.Parameter):
            return _parameter_uses(tensor, "")
        if tensor.grad is not None:
            return [Use(tensor, OTHER), Use(tensor.grad, GRADIENTS)]
    except Exception:  # a subclass may raise anything
        pass
    return [Use(tensor, OTHER)]


def all_uses(objects: list[Any], models: list[NamedModules]) -> list[Use]:
    """`objects` are from `live_objects`. A storage may come several times."""
    uses = [use for model in models for use in uses_in_model(model)]
    seen_nodes: set[Any] = set()
    for each in objects:
        if walking.is_a(each, Optimizer):
            uses += uses_in_optimizer(each)
        elif walking.is_a(each, torch.Tensor):
            uses += uses_of_tensor(each, seen_nodes)
    return uses
