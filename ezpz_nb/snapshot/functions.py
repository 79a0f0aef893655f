"""Pickles the functions that cannot be imported, so that they use the globals of their new process."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import linecache
import marshal
import operator
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from ezpz_nb.snapshot.renamed import module_today, name_today

CACHED = type(functools.lru_cache(len))
_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__")


def _look_up(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except (AttributeError, KeyError, TypeError):
        return None


def is_importable(value: Any) -> bool:
    """For a function or a class."""
    return value.__module__ != "__main__" and _look_up(value.__module__, value.__qualname__) is value


def reduce_function(function: FunctionType, namespace: dict[str, Any]) -> Any:
    """The pickler must treat `namespace` as persistent."""
    if is_importable(function):
        return NotImplemented
    decorated = (
        _look_up(function.__module__, function.__qualname__) if function.__module__ != "__main__" else None
    )
    if decorated is not None and inspect.unwrap(decorated) is function:
        return _undecorated, (function.__module__, function.__qualname__)
    scope: Any = function.__globals__
    if scope is not namespace:
        home = scope.get("__name__")
        if scope is not getattr(sys.modules.get(home), "__dict__", None):
            return NotImplemented  # it has globals of its own, as one from %run does
        scope = home
    state = {name: getattr(function, name) for name in _ATTRIBUTES}, vars(function)
    arguments = (function.__code__, scope, function.__name__, function.__closure__)
    return _function, arguments, state, None, None, _fill_function


def _undecorated(module: str, name: str) -> Any:
    module, name = name_today(module, name)
    return inspect.unwrap(operator.attrgetter(name)(importlib.import_module(module)))


def _function(code: CodeType, scope: Any, name: str, closure: Any) -> FunctionType:
    scope = vars(importlib.import_module(module_today(scope))) if isinstance(scope, str) else scope
    return FunctionType(code, scope, name, None, closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in {**state[0], **state[1]}.items():
        setattr(function, name, value)


def reduce_cached(wrapper: Any) -> Any:
    return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _cached(function: FunctionType, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


def reduce_cell(cell: CellType) -> Any:
    """Its content comes after it, since a method's cell may hold the method's class."""
    try:
        return _cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _cell, ()


def _cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, content: tuple[Any]) -> None:
    cell.cell_contents = content[0]


def reduce_code(code: CodeType) -> Any:
    place = (code.co_filename, code.co_name, code.co_firstlineno, code.co_freevars)
    return _code, (importlib.util.MAGIC_NUMBER, marshal.dumps(code), place)


def _code(magic: bytes, compiled: bytes, place: tuple[str, str, int, tuple[str, ...]]) -> CodeType:
    if magic == importlib.util.MAGIC_NUMBER:
        return marshal.loads(compiled)
    # Another Python's bytecode would crash this one.
    source = "".join(linecache.getlines(place[0]))
    whole = compile(source, place[0], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found = [
        each for each in _inside(whole) if (each.co_name, each.co_firstlineno, each.co_freevars) == place[1:]
    ]
    if len(found) != 1:
        raise ValueError(f"the function {place[1]} was compiled by another version of Python")
    return found[0]


def _inside(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inside(constant)
