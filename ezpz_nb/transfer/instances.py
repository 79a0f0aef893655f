"""Finds the variables that hold instances of a class that has been replaced, and words the notice."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from ezpz_nb.state import walking
from ezpz_nb.state.walking import is_a
from ezpz_nb.system.shell import current_shell

_LEAD_EVERYWHERE = (type, ModuleType, FrameType, TracebackType)
_MOST_NAMES = 4
_replaced: weakref.WeakSet[type] = weakref.WeakSet()


def listed(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    text = ", ".join(quoted[:_MOST_NAMES])
    return f"{text} and more" if len(quoted) > _MOST_NAMES else text


def is_history(name: str) -> bool:
    """Whether IPython holds the results of earlier cells in this variable."""
    return name == "Out" or walking.is_ipythons(name)


def is_redefinition(old: Any, new: Any) -> bool:
    if old is new or not is_a(old, type) or not is_a(new, type):
        return False
    return (old.__module__, old.__qualname__) == (new.__module__, new.__qualname__)


def notice(replaced: Collection[type], namespace: Mapping[str, Any]) -> str | None:
    """Return one line if variables hold instances of these classes, or of earlier ones with their names."""
    _replaced.update(replaced)
    names = {cls.__qualname__ for cls in replaced}
    current = set(map(id, list(namespace.values())))
    outdated: dict[type, str] = {}  # each with the name of the class that was replaced
    for cls in list(_replaced):
        if cls in replaced or (cls.__qualname__ in names and id(cls) not in current):
            outdated.update(dict.fromkeys(_with_subclasses_and_inner(cls), cls.__qualname__))
    # This check runs in C, and usually spares the walk through the variables.
    if not outdated or not any(type(each) in outdated for each in gc.get_referrers(*outdated)):
        return None
    holders = _holders(outdated, namespace)
    if not holders:
        return None
    classes = sorted({outdated[kind] for kinds in holders.values() for kind in kinds})
    have = "has a new definition" if len(classes) == 1 else "have new definitions"
    hold = "holds" if len(holders) == 1 else "hold"
    return (
        f"{listed(classes)} {have}, but {listed(holders)} still {hold} instances of the old one, which keep "
        "its code and may fail pickle and isinstance: make them again."
    )


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _with_subclasses_and_inner(cls: type) -> Iterator[type]:
    yield from _with_subclasses(cls)
    for name, inner in vars(cls).items():
        if is_a(inner, type) and inner.__qualname__ == f"{cls.__qualname__}.{name}":
            yield from _with_subclasses_and_inner(inner)


def _holders(kinds: Collection[type], namespace: Mapping[str, Any]) -> dict[str, set[type]]:
    skip = {id(namespace), id(current_shell()), id(namespace.get("Out"))}
    holders = {}
    for name in sorted(name for name in list(namespace) if not is_history(name)):
        found, seen = _search(namespace.get(name), kinds, skip)
        if found:
            holders[name] = found
        else:
            skip |= seen  # none of these leads to an instance
        if len(holders) > _MOST_NAMES:
            break
    return holders


def ids_held_by(value: Any, not_through: type) -> set[int]:
    """Return the ids of all that a value holds, except what only instances of one class lead to."""
    return _search(value, set(_with_subclasses(not_through)), frozenset())[1]


def _search(value: Any, kinds: Collection[type], skip: Set[int]) -> tuple[set[type], set[int]]:
    """Return those of the classes of which the value holds instances, and the ids of all that was seen."""
    found: set[type] = set()
    seen: set[int] = set()

    def referents_of(kind: type) -> walking.Referents:
        if kind in kinds:
            found.add(kind)
            return walking.nothing
        if kind is FunctionType:  # but not its globals
            return lambda function: (function.__closure__, function.__defaults__, function.__kwdefaults__)
        return walking.nothing if issubclass(kind, _LEAD_EVERYWHERE) else None

    for level in walking.reachable(value, skip, referents_of):
        seen.update(map(id, level))
    return found, seen
