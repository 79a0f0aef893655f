"""Reads the user's frames: which statement each is in, whether it can go on from there, and its variables."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from ezpz_nb.compat.spellings import COMPILED_CALL_FILE
from ezpz_nb.loops import names, sources
from ezpz_nb.loops.sources import Place
from ezpz_nb.state.code import cell_contents, nested_code

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PASSES_VALUE_ON = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.Await)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
# The code that runs the rest of a function. Whatever called the function has been checked already.
continuations: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_calls: dict[tuple[int, int, int, bool], tuple[Place | None, CodeType, CodeType]] = {}


class Entry(NamedTuple):
    """A frame and the instruction that it is at, or was at when an error passed through it."""

    frame: FrameType
    instruction: int
    line: int | None

    @classmethod
    def of(cls, frame: FrameType) -> Entry:
        return cls(frame, frame.f_lasti, frame.f_lineno)

    def places(self) -> list[Place]:
        return sources.places_at(self.frame.f_code, self.span())

    def span(self) -> sources.Span:
        return sources.span_of(self.frame.f_code, self.instruction, self.line)


def is_users(frame: FrameType) -> bool:
    return sources.source_of(frame.f_code) is not None


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(COMPILED_CALL_FILE)


def can_go_on_in(place: Place) -> bool:
    """An error that was being handled cannot be brought back, nor can what `fork_rng` has put aside."""
    if any(block in ("handlers", "finalbody") for block, _ in place.path):
        return False
    entered = (node for node in place.nodes[:-1] if isinstance(node, ast.With))
    return not any(names.name_of(call) == "fork_rng" for node in entered for call in sources.calls_in(node))


def call_between(caller: Entry, between: Sequence[FrameType], callee: FrameType) -> Place | None:
    """Return the call that led to `callee`, if the rest of `callee` can take its place.

    `between` has the frames of libraries that lie between the two, such as a decorator's.
    """
    if between and any(map(is_compiled_call, between)):
        return None
    key = (id(caller.frame.f_code), caller.instruction, id(callee.f_code), bool(between))
    if key not in _calls:
        _calls[key] = _find_call(caller, bool(between), callee.f_code), caller.frame.f_code, callee.f_code
    return _calls[key][0]


def _find_call(caller: Entry, is_indirect: bool, callee: CodeType) -> Place | None:
    source, function = sources.source_of(callee), sources.function_of(callee)
    if source is None or callee.co_flags & _SUSPENDS or (function and function not in source.functions):
        return None
    return _only_call(caller, lambda call: _leads_to(call, callee, source, is_indirect, caller.frame))


def call_named(caller: Entry, name: str) -> Place | None:
    """Return the call of a method such as `train` that the frame is in, if something can take its place."""
    return _only_call(caller, lambda call: names.name_of(call) == name)


def _only_call(caller: Entry, matches: Callable[[ast.Call], bool]) -> Place | None:
    span = caller.span()
    found = [
        replace(place, call=index)
        for place in caller.places()
        for index, call in enumerate(sources.calls_in(place.statement))
        if span.may_be(call) and matches(call)
    ]
    return found[0] if len(found) == 1 and can_go_on_in(found[0]) and _can_be_replaced(found[0]) else None


def _leads_to(
    call: ast.Call, callee: CodeType, source: sources.Source, is_indirect: bool, frame: Any
) -> bool:
    function = sources.function_of(callee)
    if function is None:
        return magic_of(call) == "run" and callee.co_filename != frame.f_code.co_filename
    has_its_name = names.name_of(call) == callee.co_name
    if id(callee) in continuations:
        return has_its_name or bool(names.with_effects([call]))
    if is_indirect:
        # A library may call a function many times, unless it only decorates it, or starts a program with it.
        called = _look_up(call.func, frame)
        is_wrapper = type(called) is FunctionType and _code_of(inspect.unwrap(called)) is callee
        is_decorated = (has_its_name or is_wrapper) and bool(source.scope(function).decorator_list)
        return is_decorated or callee.co_name == "main"
    return has_its_name or _code_of(_look_up(call.func, frame)) is callee


def magic_of(call: ast.Call) -> str:
    is_magic = names.name_of(call) in ("run_line_magic", "run_cell_magic") and call.args
    return str(getattr(call.args[0], "value", "")) if is_magic else ""


def _look_up(expression: ast.AST, frame: FrameType) -> Any:
    """Evaluate a name, or an attribute or item of one, without running any of the user's code."""
    if isinstance(expression, ast.Name):
        return variables_of(frame).get(expression.id, frame.f_globals.get(expression.id))
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_look_up(expression.value, frame), expression.attr, None)
    if isinstance(expression, ast.Subscript):
        container = _look_up(expression.value, frame)
        is_constant = isinstance(expression.slice, ast.Constant)
        key = getattr(expression.slice, "value", None) if is_constant else _look_up(expression.slice, frame)
        with contextlib.suppress(LookupError, TypeError):
            return container[key] if type(container) in (dict, list, tuple) else None
    return None


def _code_of(called: Any) -> CodeType | None:
    if type(called) is functools.partial:
        return _code_of(called.func)
    if type(called) in (MethodType, staticmethod, classmethod):
        return _code_of(called.__func__)
    if type(called) is not FunctionType:
        called = inspect.getattr_static(type(called), "__call__", None)
    return called.__code__ if type(called) is FunctionType else None


def _can_be_replaced(place: Place) -> bool:
    """The statement is evaluated again around the call, so what came before the call must have no effects."""
    assert place.call is not None
    calls = sources.calls_in(place.statement)
    call = calls[place.call]
    nodes = [node for part in sources.header_of(place.statement) for node in ast.walk(part)]
    around = [node for node in nodes if call in ast.walk(node)]
    if isinstance(place.statement, ast.While) or any(isinstance(node, _PASSES_VALUE_ON) for node in around):
        return False
    others = [each for each in calls if each not in around and each not in ast.walk(call)]
    start = (call.lineno, call.col_offset)
    return not any((each.lineno, each.col_offset) < start for each in names.with_effects(others))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a function's local variables."""
    if not is_function(frame):
        return {}
    own = frame.f_locals
    found = dict(own)
    # Before Python 3.13 the frame has a copy of its own, which would keep old batches alive.
    if type(own) is dict and not {"locals", "vars", "exec"}.intersection(frame.f_code.co_names):
        own.clear()
    return found


def cells_of(frame: FrameType) -> dict[str, CellType]:
    """Find the cells through which a frame shares its variables with closures. No frame tells them."""
    code = frame.f_code
    inner = [each for each in nested_code(code) if each.co_freevars and each.co_name not in _COMPREHENSIONS]
    shared = {*code.co_cellvars, *code.co_freevars} if inner else set()
    found: dict[str, CellType] = {}
    for function in gc.get_referrers(*inner) if shared else ():
        if type(function) is FunctionType:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                if name in shared and name not in found and _is_cell_of(frame, name, cell):
                    found[name] = cell
    return found


def _is_cell_of(frame: FrameType, name: str, cell: CellType) -> bool:
    """Another call of the same function has other cells, which may hold the very same value."""
    contents = cell_contents(cell)
    if contents and variables_of(frame).get(name, cell) is not contents[0]:
        return False
    cell.cell_contents = probe = object()
    try:
        return variables_of(frame).get(name) is probe
    finally:
        if contents:
            cell.cell_contents = contents[0]
        else:
            del cell.cell_contents
