"""Walks through what a value holds, without running any code that the user's classes define."""

from __future__ import annotations

import gc
import re
import types
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, Optional

# A class with a metaclass need not be hashable, so classes are looked up by their ids.
_ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str)))
_IPYTHON_HISTORY = re.compile(r"_+|_i+|_i?\d+|_[iod]h|__\w+__|_exit_code")

Path = tuple[Any, ...]  # the keys, indices and attribute names that lead to a value
Children = Callable[[Any], Iterable[tuple[Any, Any]]]
Referents = Optional[Callable[[Any], Iterable[Any]]]


class Attribute(str):
    """A step of a path that is the name of an attribute, and not a key."""


def is_a(value: Any, kind: Any) -> bool:
    """Like `isinstance`, which would run the `__class__` property of a proxy."""
    return issubclass(type(value), kind)


def is_atom(value: Any) -> bool:
    return id(type(value)) in _ATOMS


def are_atoms(values: Iterable[Any]) -> bool:
    return _ATOMS.issuperset(map(id, map(type, values)))


def is_ipythons(name: object) -> bool:
    """Whether Python or IPython sets this variable, as they do `__name__`, `_` and `_i3`."""
    return bool(_IPYTHON_HISTORY.fullmatch(str(name)))


def has_attributes(kind: type) -> bool:
    """Whether its instances have a real `__dict__`. A proxy has a property of that name."""
    descriptors = [vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)]
    return bool(kind.__dictoffset__ and descriptors) and property not in map(type, descriptors)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a copy of an instance's `__dict__`. Classes and modules do not count as instances."""
    if is_a(value, (type, types.ModuleType)) or not has_attributes(type(value)):
        return {}
    return dict(object.__getattribute__(value, "__dict__"))


def public_attributes(value: Any) -> list[tuple[Any, Any]]:
    attributes = attributes_of(value).items()
    return [(Attribute(name), each) for name, each in attributes if not str(name).startswith("_")]


def items_of(value: Any) -> list[tuple[Any, Any]]:
    """Return the items of a dict, list or tuple that can be named by a key and can hold something."""
    items: Iterable[tuple[Any, Any]] = ()
    if is_a(value, dict):
        items = list(dict.items(value))
    elif is_a(value, list):
        items = enumerate(list.__iter__(value))
    elif is_a(value, tuple):
        items = enumerate(tuple.__iter__(value))
    return [(key, item) for key, item in items if not is_atom(item) and type(key) in (int, str)]


def walk(value: Any, children: Children, depth: float, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield a value, and what it holds down to `depth` levels below it, each with its path."""
    yield path, value
    if depth > 0:
        for step, child in children(value):
            yield from walk(child, children, depth - 1, (*path, step))


def dotted(path: Path) -> str:
    """Spell a path as torch spells the name of a parameter, such as `layers.0.weight`."""
    return ".".join(str(step) for step in path if step != "")


def reachable(value: Any, skip: Set[int], referents_of: Callable[[type], Referents]) -> Iterator[list[Any]]:
    """Yield all that a value refers to, at any depth and with or without a name, one level at a time.

    `skip` has the ids of objects to pass over. For each class, `referents_of` gives the function that lists
    what an instance refers to, or None to ask the garbage collector, which is far quicker.
    """
    seen: set[int] = set()
    level = [value]
    while level:
        by_id = dict(zip(map(id, level), level))
        fresh = set(by_id) - seen - skip
        seen |= fresh
        level = list(map(by_id.__getitem__, fresh))
        yield level

        kinds = list(map(type, level))
        special = {key: referents_of(kind) for key, kind in dict(zip(map(id, kinds), kinds)).items()}
        following: list[Any] = []
        if any(special.values()):
            ordinary = []
            for item in level:
                if referents := special[id(type(item))]:
                    following += referents(item)
                else:
                    ordinary.append(item)
            level = ordinary
        following += gc.get_referents(*level)
        level = list(filter(gc.is_tracked, following))


def nothing(_: Any) -> Iterable[Any]:
    """For `reachable`: do not look into this object."""
    return ()
