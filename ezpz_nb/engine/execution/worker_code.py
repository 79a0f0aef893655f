"""Carries functions and classes from cells into a worker process, where they share their globals.

A spawned worker starts with none of a cell's names, so it gets those that the code uses.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
import uuid
import weakref
from typing import Any, NamedTuple

import cloudpickle

from ezpz_nb.transfer import classes
from ezpz_nb.transfer.fingerprints import CACHED, digest, look_up
from ezpz_nb.transfer.functions import cached

CELLS = "cells"  # the key of the cells' own globals
_KEY = "__ezpz_scope__"  # holds the key of other globals, such as a script's


class _Given(NamedTuple):
    cell: int
    value: Any
    digest: str


scopes: dict[str, dict[str, Any]] = {}  # globals, by key
_given: dict[tuple[int, str], _Given] = {}  # by the id of the globals, and the name in them
_new: weakref.WeakSet[Any] = weakref.WeakSet()  # classes and functions that wait for their content
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_functions: dict[str, types.FunctionType] = {}  # in a worker, the named ones by token


def token_of(item: Any) -> str:
    return _tokens.setdefault(item, uuid.uuid4().hex)


def is_from_cells(item: Any) -> bool:
    return issubclass(type(item), (type, types.FunctionType, CACHED)) and item.__module__ == "__main__"


def is_named(item: Any) -> bool:
    return look_up(vars(sys.modules["__main__"]), item.__qualname__) is item


class _Pickler(cloudpickle.Pickler):
    """With `cell` None it leaves out all globals. If `careful`, it leaves out those that cannot go."""

    def __init__(self, cell: int | None, careful: bool = False) -> None:
        self._file, self._cell, self._careful = io.BytesIO(), cell, careful
        super().__init__(self._file)

    def dumps(self, item: Any) -> bytes:
        self.dump(item)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CACHED and is_from_cells(value):
            return cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return classes.reduce_marker(value)
        if parts := classes.take_apart(value, reduced):
            arguments = (
                classes.origin_of(value).token,
                parts.frame,
                is_from_cells(value) and is_named(value),
            )
            return _class, arguments, parts.content, None, None, _fill_class
        if type(value) is not types.FunctionType:
            return reduced
        _, (code, basics, *rest), (attributes, slots), _, _, setter = reduced
        scope = value.__globals__
        if scope.get("__name__") != "__main__":  # a library's decorator made it
            return reduced
        key = CELLS if scope is scopes.get(CELLS) else scope.setdefault(_KEY, uuid.uuid4().hex)
        used = {name: each for name, each in slots["__globals__"].items() if self._goes(name, each)}
        state = (setter, (attributes, {**slots, "__globals__": {}}), used, self._cell)
        token = token_of(value) if is_named(value) else None  # another's closure may have changed
        return _function, (token, code, key, basics, rest), state, None, None, _fill_function

    def _goes(self, name: str, value: Any) -> bool:
        if self._careful:
            try:
                _Pickler(None).dumps(value)
            except Exception as error:
                _mention(name, str(error).rstrip("."), self._cell)
                return False
        return self._cell is not None


@functools.lru_cache
def _mention(name: str, reason: str, cell: int) -> None:
    print(
        f"Workers do not get `{name}` ({reason}): if they need it, set it in an initializer.", file=sys.stderr
    )


def dumps(item: Any, cell: int) -> bytes:
    try:
        return _Pickler(cell).dumps(item)
    except Exception:  # often a connection or a file, of which each worker opens its own
        return _Pickler(cell, careful=True).dumps(item)


def loads(data: bytes) -> Any:
    item = pickle.loads(data)
    for place, given in list(_given.items()):  # only now is each value whole
        if not given.digest:
            _given[place] = _Given(given.cell, given.value, digest(given.value))
    return item


def _name(item: Any) -> None:
    """So that plain pickle works in the worker. A nested class is found through a stand-in for its outer."""
    *path, name = item.__qualname__.split(".")
    holder: Any = sys.modules["__main__"]
    if scopes.get(CELLS) is not vars(holder):  # a forked worker has its names already
        for part in path:
            if not hasattr(holder, part):
                setattr(holder, part, types.SimpleNamespace())
            holder = getattr(holder, part)
        if not isinstance(holder, type):
            setattr(holder, name, item)


def _class(token: str, frame: classes.Frame, named: bool) -> type:
    if (cls := classes.find(token)) is None:
        cls = classes.build(frame)
        classes.register(cls, classes.Origin(token, received={}))
        _new.add(cls)
    if named:
        _name(cls)
    return cls


def _fill_class(cls: type, content: classes.Content) -> None:
    if cls in _new:
        _new.remove(cls)
        classes.fill(cls, content)


def _function(
    token: str | None, code: types.CodeType, key: str, basics: dict[str, Any], rest: list[Any]
) -> Any:
    if token in _functions:
        return _functions[token]
    scope = scopes.setdefault(key, {**basics, "__builtins__": __builtins__})
    function = types.FunctionType(code, scope, *rest)
    _new.add(function)
    if token:
        _functions[token] = function
    return function


def _fill_function(function: Any, state: tuple[Any, Any, dict[str, Any], int]) -> None:
    setter, own, used, cell = state
    if function in _new:
        _new.remove(function)
        setter(function, own)
        if function in _functions.values():
            _name(function)
    scope = function.__globals__
    for name, value in used.items():
        if name not in scope or _is_outdated(scope, name, cell):
            scope[name] = value
            _given[id(scope), name] = _Given(cell, value, "")


def _is_outdated(scope: dict[str, Any], name: str, cell: int) -> bool:
    """Whether it came from an earlier cell, and the worker has not set or changed it since."""
    given = _given.get((id(scope), name))
    if given is None or given.cell == cell or given.value is not scope[name]:
        return False
    return is_from_cells(given.value) or given.digest == digest(given.value)
