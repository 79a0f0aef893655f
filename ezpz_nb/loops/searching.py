"""Searches the objects that a loop's variables lead to, for the state that has to be watched."""

from __future__ import annotations

import argparse
import builtins
import collections
import dis
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ezpz_nb import frameworks
from ezpz_nb.dist import randomness
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.loops import sources
from ezpz_nb.loops.watching import (
    MOST_ITEMS,
    ArrayWatch,
    BuffersWatch,
    EntriesWatch,
    GeneratorWatch,
    HandUpdatedWatch,
    ItemsWatch,
    ModesWatch,
    TensorWatch,
    UnchangingWatch,
    Variables,
    Watched,
)
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state import code
from ezpz_nb.state.tensors import has_memory, is_plain
from ezpz_nb.state.walking import are_atoms, attributes_of, has_attributes, is_a, is_atom
from ezpz_nb.system.imports import is_users

_MOST_ELEMENTS = 1 << 14  # of a tensor or an array that is copied
_MOST_OBJECTS = 400  # that one variable leads to
_DEEPEST = 6
_MOST_MODULES = 8  # of the user's own classes, whose attributes are watched
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace, Sampler, collections.UserDict)


class Search:
    """Finds what has to be watched among all that one value leads to."""

    def __init__(self, value: Any, is_batch: bool = False) -> None:
        self.watched: dict[Any, Watched] = {}  # by a key that is equal for the same object
        self.parameters: dict[Any, Watched] = {}  # these matter only in a loop with no optimizer
        self.iterators: dict[int, Any] = {}
        self.has_optimizer = False
        self.tensor_bytes = 0
        self._is_batch = is_batch
        seen = {id(value)}
        waiting = collections.deque([(value, 0)])
        while waiting and len(seen) < _MOST_OBJECTS:
            item, depth = waiting.popleft()
            for part in self._visit(item):
                if depth < _DEEPEST and not is_atom(part) and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append((part, depth + 1))
        for item, _ in waiting:
            self._visit(item)

    def _watch(self, kind: type[Watched], owner: Any) -> None:
        self.watched[kind, id(owner)] = kind(owner)

    def _visit(self, item: Any) -> Iterable[Any]:
        """Watch an object if that is needed, and return what it leads to."""
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            self._visit_tensor(item)
        elif issubclass(kind, (list, set, collections.deque)):
            self._watch(ItemsWatch, item)
            return _few(item)
        elif issubclass(kind, tuple):
            return _few(item)
        elif issubclass(kind, dict):
            if len(item) <= MOST_ITEMS and item is not vars(builtins):
                self._watch(EntriesWatch, item)
                return _few(item.values())
        elif kind is types.CellType:
            self._watch(EntriesWatch, item)
            return code.cell_contents(item)
        elif kind is numpy.ndarray:
            if item.size <= _MOST_ELEMENTS and item.flags.writeable and not item.dtype.hasobject:
                self._watch(ArrayWatch, item)
        elif kind is types.FunctionType:
            return self._visit_function(item)
        elif kind is types.MethodType:
            return item.__func__, item.__self__
        elif kind is functools.partial:
            return item.func, item.args, item.keywords
        elif issubclass(kind, type):
            return _methods_of(item)
        elif randomness.is_generator(item):
            self._watch(GeneratorWatch, item)
        elif not is_atom(item):
            return self._visit_object(item)
        return ()

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        if not is_plain(tensor):
            return
        self.tensor_bytes += tensor.numel() * tensor.element_size()
        if tensor.requires_grad and tensor.grad_fn is None and not self._is_batch:
            if tensor.is_contiguous() and has_memory(tensor):
                self.parameters[id(tensor)] = HandUpdatedWatch(tensor)
        elif tensor.requires_grad:
            self.watched[id(tensor)] = UnchangingWatch(tensor, "a tensor that requires gradients")
        elif tensor.numel() <= _MOST_ELEMENTS and has_memory(tensor):
            self._watch(TensorWatch, tensor)
        elif self._is_batch:
            self.watched[id(tensor)] = UnchangingWatch(tensor, "the batch")

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        if sources.source_of(function.__code__) is None:
            return [vars(function).get("__wrapped__")]
        scope = function.__globals__
        read, assigned = globals_of(function.__code__)
        if assigned:
            self.watched[id(scope), assigned] = Variables(scope, assigned)
        return [*(scope.get(name) for name in read), *(function.__closure__ or ()), function.__defaults__]

    def _visit_object(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if hasattr(kind, "__next__"):
            self.iterators[id(item)] = item
        if issubclass(kind, torch.nn.Module):
            return self._visit_model(item)
        if issubclass(kind, types.ModuleType):
            return _few(vars(item).values()) if is_users(item) and item.__name__ != "__main__" else ()
        attributes = attributes_of(item)
        self.has_optimizer |= any(is_a(each, torch.optim.Optimizer) for each in (item, *attributes.values()))
        if registry.find(item):  # recovery keeps optimizers and schedulers in step
            return ()
        if (adapter := frameworks.adapter_of(item)) and isinstance(adapter, ProcessBound):
            for owner in adapter.with_loop_state():
                self._watch(EntriesWatch, owner)
            return ()
        is_own = _is_users_class(kind)
        if has_attributes(kind) and (is_own or issubclass(kind, (*_PLAIN_OBJECTS, DataLoader))):
            self._watch(EntriesWatch, item)
        elif not issubclass(kind, Dataset):
            # The attributes of a library's object are its own business, but the user may have given it these.
            return [each for each in attributes.values() if is_a(each, torch.nn.Module)]
        return [*attributes.values(), kind] if is_own else attributes.values()

    def _visit_model(self, model: torch.nn.Module) -> Iterable[Any]:
        if "training" not in vars(model):  # its constructor has not run
            return ()
        self.has_optimizer |= is_a(vars(model).get("optimizer"), torch.optim.Optimizer)
        modules = list(model.modules())
        self.watched[ModesWatch, id(modules[-1]), len(modules)] = ModesWatch(modules)
        groups: dict[Any, list[torch.Tensor]] = {}
        # Recovery keeps an average's buffers in step, with its count of updates.
        averages = [each for each in modules if is_a(each, torch.optim.swa_utils.AveragedModel)]
        of_averages = {id(buffer) for each in averages for buffer in each.buffers()}
        for buffer in (each for each in model.buffers() if id(each) not in of_averages):
            is_small = is_plain(buffer) and 0 < buffer.numel() <= _MOST_ELEMENTS
            if is_small and buffer.is_contiguous() and has_memory(buffer) and not buffer.requires_grad:
                groups.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        for buffers in groups.values():
            self.watched[BuffersWatch, id(buffers[0]), len(buffers)] = BuffersWatch(buffers)
        trained = [each for each in model.parameters() if each.requires_grad]
        found: list[Any] = [*trained[:1], *trained[-1:]]
        for module in [each for each in modules if _is_users_class(type(each))][:_MOST_MODULES]:
            if frameworks.adapter_of(module) is None:
                self._watch(EntriesWatch, module)
                found += [value for name, value in vars(module).items() if not name.startswith("_")]
        return found


def _few(items: Any) -> Iterable[Any]:
    return list(items) if len(items) <= MOST_ITEMS and not are_atoms(items) else ()


def _is_users_class(kind: type) -> bool:
    return is_users(sys.modules.get(kind.__module__))


def _methods_of(kind: type) -> list[Any]:
    own = (base for base in kind.__mro__ if _is_users_class(base))
    return [each for base in own for each in vars(base).values() if type(each) is types.FunctionType]


@functools.lru_cache(maxsize=1024)
def globals_of(compiled: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that some code reads, and those that it assigns."""
    read: dict[str, None] = {}
    assigned: dict[str, None] = {}
    for each in code.nested_code(compiled):
        for instruction in dis.get_instructions(each):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read[instruction.argval] = None
            elif instruction.opname == "STORE_GLOBAL" or (instruction.opname, each) == (
                "STORE_NAME",
                compiled,
            ):
                assigned[instruction.argval] = None
    return tuple(name for name in read if not name.startswith("__")), tuple(assigned)
