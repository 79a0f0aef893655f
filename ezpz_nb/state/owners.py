"""Chooses the attributes that must be left out, so that their owners can be pickled.

An owner is an object of the user's own class, or one that holds tensors. Any other object is left out whole
if a part of it cannot be pickled, since a library's writer or connection would not work without that part.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ezpz_nb.compat.spellings import SUBMODULES
from ezpz_nb.state import code, walking
from ezpz_nb.state.walking import Path, is_a
from ezpz_nb.system.imports import is_users

_BUILT_IN_CONTAINERS = frozenset(map(id, (dict, list, tuple, set, frozenset)))
# These stay, and only the item in them that cannot be pickled is left out.
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_CODE = (types.FunctionType, functools.partial, staticmethod, classmethod, property)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class LeftOut(NamedTuple):
    label: str  # such as `net.log`
    reason: str
    value: Any


class CannotLeaveOut(TypeError):
    """The variable itself cannot be pickled, or it would lose a hook. The text is the reason."""


def is_training_state(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and is_a(value, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer))


def choose(
    name: str, value: Any, pickled: Mapping[int, Any], refused: Mapping[int, str], namespace: Any
) -> list[LeftOut]:
    """Return what to leave out of one variable.

    `pickled` has the objects that a pickler has met, apart from the built-in containers, and `refused` has
    the reason for each on which it failed. Both are by id. The search does not enter `namespace`.
    """
    graph = _Graph(value, pickled, refused, namespace)
    reasons = graph.spread(refused)
    if id(value) in reasons:
        raise CannotLeaveOut(reasons[id(value)])
    chosen = []
    for path, item in graph.walk(name, value, reasons):
        if len(path) > 2 and str(path[-2]).endswith("_hooks"):  # its module could not run without it
            raise CannotLeaveOut(f"its hook {walking.dotted(path)} cannot be pickled: {reasons[id(item)]}")
        label = walking.dotted(tuple(step for step in path if step != SUBMODULES))
        chosen.append(LeftOut(label, reasons[id(item)], item))
    return chosen


class _Graph:
    """What a variable holds, with the holders of each object. All is by id."""

    def __init__(
        self, value: Any, pickled: Mapping[int, Any], refused: Mapping[int, str], namespace: Any
    ) -> None:
        self._refused = refused
        self._objects = {id(value): value}
        self._children: dict[int, list[tuple[Any, Any]]] = {}
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        waiting = [value]
        while waiting:
            item = waiting.pop()
            is_in_pickle = id(item) in pickled or id(type(item)) in _BUILT_IN_CONTAINERS
            if not is_in_pickle or id(item) in refused or item is namespace:
                continue
            self._children[id(item)] = [each for each in _children(item) if not walking.is_atom(each[1])]
            for _, child in self._children[id(item)]:
                self._holders[id(child)].append(id(item))
                if id(child) not in self._objects:
                    self._objects[id(child)] = child
                    waiting.append(child)
        self._with_tensors = self._and_holders(
            key for key, item in self._objects.items() if is_training_state(item)
        )

    def _and_holders(self, keys: Iterable[int]) -> set[int]:
        found = set(keys)
        waiting = list(found)
        while waiting:
            new = set(self._holders[waiting.pop()]) - found
            found |= new
            waiting += new
        return found

    def _is_owner(self, item: Any) -> bool:
        kind = item if is_a(item, type) else type(item)
        if code.is_from_cells(kind) or is_users(sys.modules.get(kind.__module__)) or kind in _NAMESPACES:
            return True
        if is_a(item, (*_CONTAINERS, *_CODE)):
            return False
        return id(item) in self._with_tensors and walking.has_attributes(kind)

    def spread(self, refused: Mapping[int, str]) -> dict[int, str]:
        """Give the reason for a refusal also to all that holds the object with no owner in between."""
        reasons = {key: reason for key, reason in refused.items() if key in self._objects}
        waiting = list(reasons)
        while waiting:
            key = waiting.pop()
            for holder in self._holders[key]:
                if holder not in reasons and not self._is_owner(self._objects[holder]):
                    reasons[holder] = reasons[key]
                    waiting.append(holder)
        return reasons

    def walk(self, name: str, value: Any, reasons: Mapping[int, str]) -> Iterator[tuple[Path, Any]]:
        """Yield the outermost objects that have a reason and cannot stay, each with its shortest path."""
        leads_to_one = self._and_holders(reasons)
        seen = {id(value)}
        waiting: collections.deque[tuple[Path, Any]] = collections.deque([((name,), value)])
        while waiting:
            path, item = waiting.popleft()
            if id(item) in reasons and not self._can_stay(item, reasons):
                yield path, item
                continue
            for step, child in self._children.get(id(item), ()):
                if id(child) in leads_to_one and id(child) not in seen:
                    seen.add(id(child))
                    waiting.append(((*path, step), child))

    def _can_stay(self, item: Any, reasons: Mapping[int, str]) -> bool:
        if type(item) is types.MethodType:
            return id(item.__self__) not in reasons
        return id(item) not in self._refused and is_a(item, (*_CONTAINERS, *_CODE))


def _children(item: Any) -> list[tuple[Any, Any]]:
    """Return what an object holds, each with its name, which is empty where there is none."""
    if is_a(item, types.ModuleType):
        return []
    if is_a(item, type):
        return [*vars(item).items(), *(("", base) for base in item.__bases__)]
    named = [*walking.attributes_of(item).items(), *_slots(item), *walking.items_of(item)]
    if type(item) is types.FunctionType:  # its globals are no part of it
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
            named += [(name, each) for each in code.cell_contents(cell)]
        return [*named, ("", item.__defaults__), ("", item.__kwdefaults__)]
    known = {id(each) for _, each in named}
    if walking.has_attributes(type(item)):
        known.add(id(object.__getattribute__(item, "__dict__")))
    return named + [("", each) for each in gc.get_referents(item) if id(each) not in known]


def _slots(item: Any) -> Iterator[tuple[str, Any]]:
    for base in type(item).__mro__:
        for name, descriptor in vars(base).items() if "__slots__" in vars(base) else ():
            if type(descriptor) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it has not been set
                    yield name, descriptor.__get__(item)
