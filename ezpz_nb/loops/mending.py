"""Brings in what the user has mended since a cell was cut off: functions defined again, and edited files."""

from __future__ import annotations

import ast
import contextlib
import difflib
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

from ezpz_nb.loops import compiling, names, sources
from ezpz_nb.loops.points import SavedFrame
from ezpz_nb.loops.rewriting import Rewriter
from ezpz_nb.loops.sources import Function, Place, Source
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state.code import look_up
from ezpz_nb.state.walking import is_a
from ezpz_nb.system.imports import is_users


def take_edits(script_frames: list[SavedFrame]) -> list[str]:
    """Give the functions of scripts and of the user's modules the code that is on disk. Name the files."""
    scopes = [(frame.globals, frame.place.source.file) for frame in script_frames]
    modules = [each for name, each in list(sys.modules.items()) if is_users(each) and name != "__main__"]
    scopes += [(vars(each), str(vars(each).get("__file__"))) for each in modules]
    scopes = [(scope, file) for scope, file in scopes if file.endswith(".py") and compiling.is_users(file)]
    edited = [file for scope, file in scopes if _take_edits_of(scope, file)]
    return list(dict.fromkeys(map(os.path.basename, edited)))


def _take_edits_of(scope: dict[str, Any], file: str) -> bool:
    functions = [each for each in _functions_in(scope) if each.__code__.co_filename == file]
    if not functions or not os.path.exists(file):
        return False
    source = compiling.on_disk(file)
    outdated = [each for each in functions if not compiling.is_compiled_from(each.__code__, source)]
    if not outdated:
        return False
    try:
        compiled = compiling.functions_in(source, outdated[0].__code__.co_flags)
    except SyntaxError as error:
        raise UsageError(f"{file} has a syntax error in line {error.lineno}: mend that first.") from None
    by_function = {sources.function_of(each): each for each in compiled}
    for function in outdated:
        code = by_function.get(_named(source, function.__qualname__))
        if (
            code
            and code.co_name == function.__code__.co_name
            and code.co_freevars == function.__code__.co_freevars
        ):
            function.__code__ = code
    _define_new_names(scope, source)
    return True


def _functions_in(scope: dict[str, Any]) -> Iterator[FunctionType]:
    classes = [each for each in list(scope.values()) if is_a(each, type)]
    for value in (*scope.values(), *(each for kind in classes for each in vars(kind).values())):
        if function := _inner_function(value):
            yield function


def _inner_function(value: Any) -> FunctionType | None:
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    if type(value) is FunctionType:
        value = inspect.unwrap(value)
    return value if type(value) is FunctionType else None


def _define_new_names(scope: dict[str, Any], source: Source) -> None:
    """A mended function may use a new import, helper or constant."""
    for statement in source.tree.body:
        if isinstance(statement, sources.DEFINITIONS):
            defined = {statement.name}
        elif isinstance(statement, (ast.Import, ast.ImportFrom)):
            defined = {each.asname or each.name.partition(".")[0] for each in statement.names} - {"*"}
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
            defined = names.assigned_by([statement])
        else:
            continue
        if not defined <= scope.keys():
            body = Rewriter(source).rewrite([statement])
            code = compiling.compile_quietly(body, source.file, 0)
            sources.register(code, source)
            exec(code, scope)


def _qualified_name(source: Source, function: Function) -> str:
    definition, owners = source.functions[function]
    outer = [each.name if isinstance(each, ast.ClassDef) else f"{each.name}.<locals>" for each in owners]
    return ".".join([*outer, definition.name])


def _named(source: Source, qualified_name: str) -> Function:
    found = [each for each in source.functions if _qualified_name(source, each) == qualified_name]
    return found[-1] if found else None


def newest_source(frame: SavedFrame) -> tuple[Source, Function] | None:
    """Return the text that the frame's function or script has now, if that is another one."""
    old = frame.place
    name = _qualified_name(old.source, old.function) if old.function else ""
    outermost, _, _ = name.partition(".<locals>")
    source = None
    with contextlib.suppress(Exception):
        function = _inner_function(look_up(frame.globals, outermost)) if name else None
        source = sources.source_of(function.__code__) if function else None
    if source is None and not old.source.is_cell and os.path.exists(old.source.file):
        source = compiling.on_disk(old.source.file)
    if source is None or source.has_text_of(old.source) or (name and not _named(source, name)):
        return None
    return source, _named(source, name) if name else None


def moved(old: Place, source: Source, function: Function, is_at_top: bool) -> Place | None:
    """Find the place in a newer text that matches an older one. Return None if there is none."""
    was, now = old.source.scope(old.function), source.scope(function)
    path = []
    for depth, (block, index) in enumerate(old.path):
        must_be_alike = depth < len(old.path) - 1 or is_at_top or old.call is not None
        new_index = _matching(getattr(was, block), getattr(now, block), index, must_be_alike)
        if new_index is None:
            return None
        path.append((block, new_index))
        was, now = getattr(was, block)[index], getattr(now, block)[new_index]
    place = Place(source, function, tuple(path))
    if old.call is None:
        return place
    called = names.name_of(sources.calls_in(was)[old.call])
    calls = [index for index, each in enumerate(sources.calls_in(now)) if names.name_of(each) == called]
    if old.call in calls or len(calls) == 1:
        return replace(place, call=old.call if old.call in calls else calls[0])
    return None


def _matching(old: list[Any], new: list[Any], index: int, must_be_alike: bool) -> int | None:
    matcher = difflib.SequenceMatcher(None, [*map(_heading, old)], [*map(_heading, new)], autojunk=False)
    for verdict, start, end, new_start, new_end in matcher.get_opcodes():
        if not start <= index < end:
            continue
        if verdict == "equal":
            return new_start + index - start
        if must_be_alike:
            alike = [each for each in range(new_start, new_end) if type(new[each]) is type(old[index])]
            return alike[0] if len(alike) == 1 else None
        # The failed statement has been replaced. Any before it that has been changed too has run already.
        found = new_start + index - start
        return found if found < len(new) and (index == start or found < new_end) else None
    return None


def _heading(statement: Any) -> str:
    return f"{type(statement).__name__} {[ast.dump(each) for each in sources.header_of(statement)]}"


def begins_otherwise(old: Place, new: Place) -> bool:
    """Whether the statements ahead of a place differ between two texts of its function."""

    def ahead_of(place: Place) -> list[str]:
        statements = sources.statements_in(place.source.scope(place.function))
        ahead = itertools.takewhile(lambda entry: entry[0] != place.path, statements)
        return [_heading(statement) for _, statement in ahead]

    return ahead_of(old) != ahead_of(new)
