"""Records the small state that a loop's code can change, so that a half-done iteration can be undone.

That is counters, short lists and dicts, the attributes of the user's objects, small tensors, a model's
buffers and modes, and random generators. Parameters and optimizers are never copied.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ezpz_nb import frameworks
from ezpz_nb.compat.versions import changes
from ezpz_nb.dist import randomness
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.loops import sources
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state import code
from ezpz_nb.state.tensors import has_memory, is_plain
from ezpz_nb.state.walking import are_atoms, attributes_of, has_attributes, is_a, is_atom
from ezpz_nb.system.imports import is_users

_MOST_ITEMS = 256  # of a container that is copied. Of a longer list, only what is appended is undone.
_MOST_ELEMENTS = 1 << 14  # of a tensor or an array that is copied
_MOST_OBJECTS = 400  # that one variable leads to
_DEEPEST = 6
_SAMPLED_ELEMENTS = 8
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace, Sampler, collections.UserDict)


class Missing:
    """The value of a name that is not set."""


def is_same(one: Any, other: Any) -> bool:
    """A snapshot brings numbers and text back as equal objects, and not as the same ones."""
    if one is other:
        return True
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) is type(other) and is_atom(one) and (one == other or (one != one and other != other))


# Changes. Snapshots store these classes and their fields by name.


@dataclass
class Change:
    owner: Any
    before: Any
    after: Any

    def undo(self) -> None:
        self.put(self.before, self.after)

    def redo(self) -> None:
        self.put(self.after, self.before)

    def put(self, value: Any, replaced: Any) -> None:
        raise NotImplementedError


@dataclass
class EntryChange(Change):
    """Of a variable, an attribute or an item. A value that the user has set since is left as it is."""

    key: Any

    def put(self, value: Any, replaced: Any) -> None:
        owner = self.owner
        if type(owner) is types.CellType:
            if value is not Missing and is_same((*code.cell_contents(owner), Missing)[0], replaced):
                owner.cell_contents = value
            return
        entries = owner if is_a(owner, dict) else vars(owner)
        if is_same(entries.get(self.key, Missing), replaced):
            if value is Missing:
                del entries[self.key]
            else:
                entries[self.key] = value


@dataclass
class ItemsChange(Change):
    """Of the items of a list from `start` on, or of all items of a set or a deque."""

    start: int

    def put(self, value: Any, replaced: Any) -> None:
        owner = self.owner
        if len(owner) != self.start + len(replaced):
            return
        if is_a(owner, list):
            owner[self.start :] = value
        else:
            owner.clear()
            (owner.update if is_a(owner, set) else owner.extend)(value)


class ValuesChange(Change):
    """Of tensors, whose values lie end to end in one flat tensor."""

    def put(self, value: Any, replaced: Any) -> None:
        with torch.inference_mode():
            for tensor, part in zip(self.owner, value.split([each.numel() for each in self.owner])):
                tensor.copy_(part.view(tensor.shape))


class ArrayChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        self.owner[...] = value


class GeneratorChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        randomness.set_state_of(self.owner, value)


class ModesChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        for module, is_training in zip(self.owner, value):
            module.training = is_training


class StateChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        self.owner.load_state_dict(value)


class OrderChange(Change):
    """A replica has learnt the order of its gradients. Its first backward pass sums them in another."""

    def put(self, value: Any, replaced: Any) -> None:
        adapter = frameworks.model_of(self.owner)
        assert isinstance(adapter, frameworks.ReplicaAdapter)
        adapter.set_gradient_order(value)


# What is watched


class Watched:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> Any:
        raise NotImplementedError

    def compare(self, before: Any, after: Any) -> Iterable[Change]:
        raise NotImplementedError


class _Entries(Watched):
    def read(self) -> Any:
        owner = self.owner
        if type(owner) is types.CellType:
            return dict(enumerate(code.cell_contents(owner)))
        return dict(owner if is_a(owner, dict) else owner.__dict__)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        for key in {**before, **after}:
            old, new = before.get(key, Missing), after.get(key, Missing)
            if old is not new:
                yield EntryChange(self.owner, old, new, key)


class Variables(_Entries):
    """Some of the globals of a module, a script or the cells."""

    def __init__(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        super().__init__(owner_of(scope))
        self._scope = scope
        self._names = tuple(names)

    def read(self) -> Any:
        scope = self._scope
        return {name: scope[name] for name in self._names if name in scope}


def owner_of(scope: dict[str, Any]) -> Any:
    """Return the module with these globals, which a pickle names. Those of cells and scripts stay a dict."""
    name = scope.get("__name__", "__main__")
    module = sys.modules.get(name) if name != "__main__" else None
    return module if module is not None and vars(module) is scope else scope


class _Items(Watched):
    def read(self) -> Any:
        return list(self.owner) if len(self.owner) <= _MOST_ITEMS else len(self.owner)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        if type(before) is list and type(after) is list:
            if len(before) != len(after) or not all(map(is_same, before, after)):
                yield ItemsChange(self.owner, before, after, 0)
        elif is_a(self.owner, list):
            start, end = (each if type(each) is int else len(each) for each in (before, after))
            if start < end <= len(self.owner):
                yield ItemsChange(self.owner, [], self.owner[start:end], start)


class _Tensor(Watched):
    """It is copied only when torch has counted a change."""

    _copy: tuple[int, Any] = (-1, None)

    def read(self) -> Any:
        count = changes([self.owner])
        if count != self._copy[0] or self.owner.is_inference():
            self._copy = count, self.owner.flatten().clone()
        return self._copy[1]

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        if before is not after and before.shape == after.shape:
            yield ValuesChange([self.owner], before, after)


class _Buffers(Watched):
    """Of one dtype and device. They are always copied, since batch norm changes them uncounted."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        super().__init__(buffers)
        self._flat = [each.view(-1) for each in buffers]

    def read(self) -> Any:
        return torch.cat(self._flat)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        yield ValuesChange(self.owner, before, after)


class _Array(Watched):
    def read(self) -> Any:
        return self.owner.copy()

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        if before.shape == after.shape and before.tobytes() != after.tobytes():
            yield ArrayChange(self.owner, before, after)


class _Generator(Watched):
    def read(self) -> Any:
        return randomness.state_of(self.owner)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        yield GeneratorChange(self.owner, before, after)


class _Modes(Watched):
    """They are put back even if the user has called `eval()` since, to look at the model."""

    def read(self) -> Any:
        return [each.training for each in self.owner]

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        yield ModesChange(self.owner, before, after)


class Irreversible(Exception):
    """Something has changed of which there is no copy."""


class _Unchanging(Watched):
    """A tensor that is too large to copy, or has a graph."""

    def __init__(self, owner: torch.Tensor, what: str) -> None:
        super().__init__(owner)
        self._what = what

    def read(self) -> Any:
        return changes([self.owner])

    def compare(self, before: Any, after: Any) -> Iterable[Change]:
        if before != after:
            raise Irreversible(f"{self._what} has been changed in place")
        return ()


class _HandUpdated(Watched):
    """A parameter of no optimizer. A few values are read, since torch counts no change through `.data`."""

    def read(self) -> Any:
        return changes([self.owner]), self.owner.detach().view(-1)[:_SAMPLED_ELEMENTS].clone()

    def compare(self, before: Any, after: Any) -> Iterable[Change]:
        if before[0] != after[0] or not torch.allclose(before[1], after[1], 0, 0, equal_nan=True):
            raise Irreversible("a parameter has been updated by hand")
        return ()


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
            self._watch(_Items, item)
            return _few(item)
        elif issubclass(kind, tuple):
            return _few(item)
        elif issubclass(kind, dict):
            if len(item) <= _MOST_ITEMS and item is not vars(builtins):
                self._watch(_Entries, item)
                return _few(item.values())
        elif kind is types.CellType:
            self._watch(_Entries, item)
            return code.cell_contents(item)
        elif kind is numpy.ndarray:
            if item.size <= _MOST_ELEMENTS and item.flags.writeable and not item.dtype.hasobject:
                self._watch(_Array, item)
        elif kind is types.FunctionType:
            return self._visit_function(item)
        elif kind is types.MethodType:
            return item.__func__, item.__self__
        elif kind is functools.partial:
            return item.func, item.args, item.keywords
        elif issubclass(kind, type):
            return _methods_of(item)
        elif randomness.is_generator(item):
            self._watch(_Generator, item)
        elif not is_atom(item):
            return self._visit_object(item)
        return ()

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        if not is_plain(tensor):
            return
        self.tensor_bytes += tensor.numel() * tensor.element_size()
        if tensor.requires_grad and tensor.grad_fn is None and not self._is_batch:
            if tensor.is_contiguous() and has_memory(tensor):
                self.parameters[id(tensor)] = _HandUpdated(tensor)
        elif tensor.requires_grad:
            self.watched[id(tensor)] = _Unchanging(tensor, "a tensor that requires gradients")
        elif tensor.numel() <= _MOST_ELEMENTS and has_memory(tensor):
            self._watch(_Tensor, tensor)
        elif self._is_batch:
            self.watched[id(tensor)] = _Unchanging(tensor, "the batch")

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
                self._watch(_Entries, owner)
            return ()
        is_own = _is_users_class(kind)
        if has_attributes(kind) and (is_own or issubclass(kind, (*_PLAIN_OBJECTS, DataLoader))):
            self._watch(_Entries, item)
        elif not issubclass(kind, Dataset):
            # The attributes of a library's object are its own business, but the user may have given it these.
            return [each for each in attributes.values() if is_a(each, torch.nn.Module)]
        return [*attributes.values(), kind] if is_own else attributes.values()

    def _visit_model(self, model: torch.nn.Module) -> Iterable[Any]:
        if "training" not in vars(model):  # its constructor has not run
            return ()
        self.has_optimizer |= is_a(vars(model).get("optimizer"), torch.optim.Optimizer)
        modules = list(model.modules())
        self.watched[_Modes, id(modules[-1]), len(modules)] = _Modes(modules)
        groups: dict[Any, list[torch.Tensor]] = {}
        # Recovery keeps an average's buffers in step, with its count of updates.
        averages = [each for each in modules if is_a(each, torch.optim.swa_utils.AveragedModel)]
        of_averages = {id(buffer) for each in averages for buffer in each.buffers()}
        for buffer in (each for each in model.buffers() if id(each) not in of_averages):
            is_small = is_plain(buffer) and 0 < buffer.numel() <= _MOST_ELEMENTS
            if is_small and buffer.is_contiguous() and has_memory(buffer) and not buffer.requires_grad:
                groups.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        for buffers in groups.values():
            self.watched[_Buffers, id(buffers[0]), len(buffers)] = _Buffers(buffers)
        trained = [each for each in model.parameters() if each.requires_grad]
        found: list[Any] = [*trained[:1], *trained[-1:]]
        for module in [each for each in modules if _is_users_class(type(each))][:_SAMPLED_ELEMENTS]:
            if frameworks.adapter_of(module) is None:
                self._watch(_Entries, module)
                found += [value for name, value in vars(module).items() if not name.startswith("_")]
        return found


def _few(items: Any) -> Iterable[Any]:
    return list(items) if len(items) <= _MOST_ITEMS and not are_atoms(items) else ()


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


class Record:
    """What the watched objects and the random generators hold at one moment."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        self.watched = watched
        self.values = [each.read() for each in watched]

    def changes_until(self, later: Record) -> list[Change]:
        """This raises Irreversible if the changes cannot be undone."""
        readings = zip(self.watched, self.values, later.values)
        return [change for each, before, after in readings for change in each.compare(before, after)]

    def changes_since(self) -> list[Change]:
        return self.changes_until(Record(self.watched))
