"""Finds the variables that hold instances of classes that have been replaced, and words the notice."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from ezpz_nb.system.shell import current_shell

_HISTORY = re.compile(r"_{1,3}|_\d+|_oh|Out|__\w+__")
# Through these, everything in the process can be reached.
_OPAQUE = (type, ModuleType, FunctionType, FrameType, TracebackType)
_MOST_NAMES = 4
_replaced: weakref.WeakSet[type] = weakref.WeakSet()


def listed(names: Iterable[str]) -> str:
    names = [f"`{name}`" for name in names]
    return ", ".join(names[:_MOST_NAMES]) + " and more" * (len(names) > _MOST_NAMES)


def is_history(name: str) -> bool:
    return bool(_HISTORY.fullmatch(str(name)))


def is_redefinition(old: Any, new: Any) -> bool:
    both = old is not new and issubclass(type(old), type) and issubclass(type(new), type)
    return both and (old.__module__, old.__qualname__) == (new.__module__, new.__qualname__)


def notice(replaced: Collection[type], namespace: Mapping[str, Any]) -> str | None:
    """Return one line if variables hold instances of these classes, or of earlier ones of their names."""
    _replaced.update(replaced)
    names = {cls.__qualname__ for cls in replaced}
    current = set(map(id, list(namespace.values())))
    blame = {
        kind: cls.__qualname__
        for cls in list(_replaced)
        if cls in replaced or (cls.__qualname__ in names and id(cls) not in current)
        for kind in _family(cls)
    }
    # This pass runs in C, and usually spares the walk.
    if not blame or not any(type(each) in blame for each in gc.get_referrers(*blame)):
        return None
    holders = _holders(blame, namespace)
    if not holders:
        return None
    classes = sorted({blame[kind] for kinds in holders.values() for kind in kinds})
    one_class, one_holder = len(classes) == 1, len(holders) == 1
    return (
        f"{listed(classes)} {'has a new definition' if one_class else 'have new definitions'}, but "
        f"{listed(holders)} still {'holds' if one_holder else 'hold'} instances of the old one, which keep "
        "its code and may fail pickle and isinstance: make them again."
    )


def _family(cls: type, nested: bool = True) -> Iterator[type]:
    """The class, its subclasses, and the classes defined inside it."""
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _family(subclass, nested=False)
    for name, inner in vars(cls).items() if nested else ():
        if issubclass(type(inner), type) and inner.__qualname__ == f"{cls.__qualname__}.{name}":
            yield from _family(inner)


def _holders(kinds: Collection[type], namespace: Mapping[str, Any]) -> dict[str, set[type]]:
    shell = current_shell()
    barren = {id(namespace), id(shell), id(namespace.get("Out"))}
    holders = {}
    for name in sorted(name for name in list(namespace) if not is_history(name)):
        found, seen = _search(namespace.get(name), kinds, barren)
        if not found:
            barren |= seen
            continue
        holders[name] = found
        if len(holders) > _MOST_NAMES:
            break
    return holders


def reachable(value: Any, end: type) -> set[int]:
    """Return the ids of all that it holds, short of what instances of `end` hold."""
    return _search(value, set(_family(end, nested=False)), set())[1]


def _search(value: Any, kinds: Collection[type], barren: set[int]) -> tuple[set[type], set[int]]:
    """Return the kinds that it holds, and the ids of all that was seen. A level at a time keeps this in C."""
    found: set[type] = set()
    seen: set[int] = set()
    level = [value]
    while level:
        by_id = dict(zip(map(id, level), level))
        fresh = set(by_id) - seen - barren
        seen |= fresh
        level = list(map(by_id.__getitem__, fresh))
        present = set(map(type, level))
        found.update(kind for kind in present if kind in kinds)
        functions = [each for each in level if type(each) is FunctionType] if FunctionType in present else []
        if ends := {kind for kind in present if kind in kinds or issubclass(kind, _OPAQUE)}:
            level = [each for each in level if type(each) not in ends]
        level += [(each.__closure__, each.__defaults__, each.__kwdefaults__) for each in functions]
        level = list(filter(gc.is_tracked, gc.get_referents(*level)))
    return found, seen
