"""Compiles the user's cells, scripts and modules with tracked loops, and gives others the plain code."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import linecache
import os
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType
from typing import Any

import wrapt

from ezpz_nb.loops import hooks, rewriting, sources
from ezpz_nb.loops.sources import Source
from ezpz_nb.state.code import forms, nested_code
from ezpz_nb.system.imports import is_library

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ANNOTATIONS = __future__.annotations.compiler_flag


def install() -> None:
    forms.plain = plain
    forms.tracked = tracked
    hooks.provide({})
    wrapt.wrap_function_wrapper(SourceFileLoader, "get_code", _get_code)
    wrapt.register_post_import_hook(_give_numba_plain_code, "numba.core.bytecode")


def is_users(file: str) -> bool:
    return not is_library(file) and not file.startswith(_OURS) and f"{os.sep}torch{os.sep}" not in file


def _get_code(get_code: Callable[..., Any], loader: Any, arguments: Any, options: Any) -> Any:
    code = get_code(*arguments, **options)
    if code is None or not is_users(code.co_filename):
        return code
    return with_tracking(code, decode_source(loader.get_data(loader.path)))


def _give_numba_plain_code(bytecode: Any) -> None:
    """numba compiles a function from its bytecode."""
    get_code = bytecode.get_code_object
    bytecode.get_code_object = lambda function: (code := get_code(function)) and plain(code)


def with_tracking(code: CodeType, text: str) -> CodeType:
    """Return the code of a whole file with its loops tracked. `code` is what Python has made of `text`."""
    source = Source(code.co_filename, text)
    if rewriting.may_change(text):
        with contextlib.suppress(SyntaxError, RecursionError):  # Python allows only 20 nested blocks
            body = rewriting.Rewriter(source).rewrite(source.parse().body)
            code = compile_quietly(_with_hooks(body), source.file, code.co_flags)
    sources.register(code, source)
    return code


def _with_hooks(body: list[Any]) -> list[Any]:
    """Make the hooks a global of the module, since cloudpickle sends only those with a function."""
    is_preamble = [isinstance(each, ast.Expr) or getattr(each, "module", "") == "__future__" for each in body]
    if all(is_preamble):
        return body
    first = is_preamble.index(False)
    return [*body[:first], rewriting.written(f"{hooks.NAME} = {hooks.NAME}", body[first]), *body[first:]]


def cell_with_tracking(statements: list[Any], file: str) -> list[Any]:
    source = sources.of_cell(file)
    if not rewriting.may_change(source.text):
        return statements
    try:
        rewritten = rewriting.Rewriter(source).rewrite(statements)
        compile_quietly(rewritten, file, 0)
    except (SyntaxError, RecursionError):  # IPython then reports any mistake in the user's own code
        return statements
    return rewritten


def compile_quietly(statements: list[Any], file: str, flags: int) -> CodeType:
    flags = flags & _ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(ast.Module(statements, []), file, "exec", flags, dont_inherit=True)


# The two forms of one function


def is_tracked(code: CodeType) -> bool:
    return any(hooks.NAME in each.co_names for each in nested_code(code))


def plain(code: CodeType) -> CodeType:
    """Return a function's code as Python itself would have compiled it."""
    source = sources.source_of(code) if is_tracked(code) else None
    if source is None:
        return code
    return next(_namesakes(code, _compiled(source, code.co_flags & _ANNOTATIONS, False)), code)


def tracked(code: CodeType) -> CodeType:
    """Return the tracked form of a function that has come in a pickle, if its text is still at hand."""
    file, flags = code.co_filename, code.co_flags & _ANNOTATIONS
    if not is_users(file) or is_tracked(code):
        return code
    source = sources.source_of(code) or on_disk(file)
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        if source.is_cell and not rewriting.may_change(source.text):
            return code
        if source.is_cell or code in _namesakes(code, _compiled(source, flags, False)):
            return next(_namesakes(code, _compiled(source, flags, True)), code)
    return code


def is_compiled_from(code: CodeType, source: Source) -> bool:
    if known := sources.source_of(code):
        return known.has_text_of(source)
    with contextlib.suppress(SyntaxError):  # it was imported before the rank was set up, or was in a pickle
        return code in _compiled(source, code.co_flags & _ANNOTATIONS, False)
    return False


def on_disk(file: str) -> Source:
    linecache.checkcache(file)
    return _source(file, "".join(linecache.getlines(file)))


_source = functools.lru_cache(maxsize=64)(Source)


def functions_in(source: Source, flags: int) -> list[CodeType]:
    """Return the tracked code of all that a source defines."""
    return _compiled(source, flags & _ANNOTATIONS, True)


@functools.lru_cache(maxsize=64)
def _compiled(source: Source, flags: int, tracks_loops: bool) -> list[CodeType]:
    body = source.tree.body
    if tracks_loops:
        body = rewriting.Rewriter(source).rewrite(body)
    pieces = [[each] for each in body] if source.is_cell else [body]  # IPython compiles each statement alone
    compiled = [compile_quietly(piece, source.file, flags) for piece in pieces]
    for code in compiled:
        sources.register(code, source)
    return [each for code in compiled for each in nested_code(code)]


def _namesakes(code: CodeType, candidates: list[CodeType]) -> Iterator[CodeType]:
    """Yield the candidates that can replace `code`. Two lambdas on one line cannot be told apart."""
    fields = ("co_name", "co_firstlineno", "co_freevars")
    found = [
        each for each in candidates if all(getattr(each, name) == getattr(code, name) for name in fields)
    ]
    if len(found) == 1 or code.co_name.isidentifier():
        yield from found
