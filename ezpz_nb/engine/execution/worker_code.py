"""Carries functions and classes from cells into a worker process, where they share their globals.

A spawned worker starts with none of a cell's variables, so it gets those that the code reads.
"""

from __future__ import annotations

import functools
import io
import sys
import types
import uuid
import weakref
from typing import Any, NamedTuple

from ezpz_nb.state import classes, code, hook_ids, rebuilding
from ezpz_nb.state.digests import digest
from ezpz_nb.state.pickling import Call, Globals, Pickler, Unpickler, module_attributes
from ezpz_nb.state.walking import is_a

CELLS = "cells"  # the key of the cells' own globals in `scopes`
_KEY = "__ezpz_scope__"  # other globals, such as a script's, hold their key under this name


class _SentGlobal(NamedTuple):
    cell: int  # during which it was sent
    value: Any
    digest: str  # of the value as it arrived


scopes: dict[str, dict[str, Any]] = {}  # globals, by key
_sent: dict[tuple[int, str], _SentGlobal] = {}  # in a worker: by the id of the globals, and the name in them
_unfilled: weakref.WeakSet[Any] = weakref.WeakSet()  # classes and functions that wait for their attributes
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_functions: dict[str, types.FunctionType] = {}  # in a worker: those that have a name, by token


def token_of(item: Any) -> str:
    return _tokens.setdefault(item, uuid.uuid4().hex)


def is_named(item: Any) -> bool:
    return code.look_up(vars(sys.modules["__main__"]), item.__qualname__) is item


class _WorkerPickler(Pickler):
    reuses_classes = False  # `_class` does that

    def __init__(self, cell: int | None, skips_unpicklable: bool = False) -> None:
        """With no `cell`, it leaves out all globals."""
        self._file = io.BytesIO()
        self._cell, self._skips_unpicklable = cell, skips_unpicklable
        super().__init__(self._file)

    def dumps(self, item: Any) -> bytes:
        self.dump((item, hook_ids.next_id()))
        return self._file.getvalue()

    def reduce_class(self, cls: type, parts: classes.Parts) -> Any:
        arguments = (classes.origin_of(cls).token, parts.frame, code.is_from_cells(cls) and is_named(cls))
        return _class, arguments, parts.content, None, None, _fill_class

    def reduce_function(self, function: types.FunctionType) -> Any:
        if "torch" in sys.modules:
            from ezpz_nb import frameworks

            if (reduced := frameworks.reduce(function)) is not NotImplemented:
                return reduced
        reduced = super().reduce_function(function)
        if not _has_cell_globals(function) or reduced[0] is not rebuilding.function:
            return reduced
        _, arguments, state, *_ = reduced
        # A function without a name is made anew each time, since its closure may have changed.
        token = token_of(function) if is_named(function) else None
        return _function, (token, *arguments), state, None, None, _fill_function

    def reduce_object(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and is_a(value, torch.nn.Module):  # a worker is no member of the rank's process groups
            from ezpz_nb import frameworks
            from ezpz_nb.frameworks.unwrapping import reduce_module

            if frameworks.is_sharded(value):
                raise TypeError("it holds a sharded model")
            return reduce_module(value, frameworks.Parameters())
        return super().reduce_object(value)

    def globals_of(self, function: types.FunctionType) -> Globals:
        if not _has_cell_globals(function):  # a library's decorator has made it
            return super().globals_of(function)
        original = function.__globals__
        key = CELLS if original is scopes.get(CELLS) else original.setdefault(_KEY, uuid.uuid4().hex)
        scope = Call(_scope, key, module_attributes(original))
        read = {
            name: value for name, value in code.globals_read_by(function).items() if self._sends(name, value)
        }
        return Globals(
            scope, (code.submodules_read_by(function), Call(_set_globals, scope, read, self._cell))
        )

    def _sends(self, name: str, value: Any) -> bool:
        if self._skips_unpicklable:
            try:
                _WorkerPickler(None).dumps(value)
            except Exception as error:
                _mention_once(name, str(error).rstrip("."), self._cell)
                return False
        return self._cell is not None


def _has_cell_globals(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__") == "__main__"


@functools.lru_cache
def _mention_once(name: str, reason: str, cell: int) -> None:
    print(
        f"Workers do not get `{name}` ({reason}): if they need it, set it in an initializer.", file=sys.stderr
    )


def dumps(item: Any, cell: int) -> bytes:
    try:
        return _WorkerPickler(cell).dumps(item)
    except Exception:  # the cause is often a connection or a file, of which each worker opens its own
        return _WorkerPickler(cell, skips_unpicklable=True).dumps(item)


def loads(data: bytes) -> Any:
    item, next_hook_id = Unpickler(io.BytesIO(data)).load()
    hook_ids.reserve(next_hook_id)
    for place, sent in list(_sent.items()):  # only now is each value whole
        if not sent.digest:
            _sent[place] = _SentGlobal(sent.cell, sent.value, digest(sent.value))
    return item


# The rest runs in the worker, called by the pickle.


def _give_name(item: Any) -> None:
    """Let plain pickle find it in the worker. A nested class gets a stand-in for its outer class."""
    *path, name = item.__qualname__.split(".")
    holder: Any = sys.modules["__main__"]
    if scopes.get(CELLS) is vars(holder):  # a forked worker has its names already
        return
    for step in path:
        if not hasattr(holder, step):
            setattr(holder, step, types.SimpleNamespace())
        holder = getattr(holder, step)
    if not isinstance(holder, type):
        setattr(holder, name, item)


def _class(token: str, frame: classes.Frame, has_name: bool) -> type:
    cls = classes.find(token)
    if cls is None:
        cls = classes.build(frame)
        classes.register(cls, classes.Origin(token, received={}))
        _unfilled.add(cls)
    if has_name:
        _give_name(cls)
    return cls


def _fill_class(cls: type, content: classes.Content) -> None:
    if cls in _unfilled:
        _unfilled.remove(cls)
        classes.fill(cls, content)


def _function(token: str | None, *arguments: Any) -> types.FunctionType:
    if token in _functions:
        return _functions[token]
    function = rebuilding.function(*arguments)
    _unfilled.add(function)
    if token:
        _functions[token] = function
    return function


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    if function in _unfilled:
        _unfilled.remove(function)
        rebuilding.fill_function(function, state)
        if function in _functions.values():
            _give_name(function)


def _scope(key: str, initial: dict[str, Any]) -> dict[str, Any]:
    return scopes.setdefault(key, initial)


def _set_globals(scope: dict[str, Any], values: dict[str, Any], cell: int) -> None:
    for name, value in values.items():
        if name not in scope or _is_outdated(scope, name, cell):
            scope[name] = value
            _sent[id(scope), name] = _SentGlobal(cell, value, "")


def _is_outdated(scope: dict[str, Any], name: str, cell: int) -> bool:
    """Whether it came from an earlier cell, and the worker has not set or changed it since."""
    sent = _sent.get((id(scope), name))
    if sent is None or sent.cell == cell or sent.value is not scope[name]:
        return False
    return code.is_from_cells(sent.value) or sent.digest == digest(sent.value)
