"""The text of the user's cells and files, and the places in it."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, Optional

from ezpz_nb.state.code import nested_code

LOOPS = (ast.For, ast.While)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_CELL_FILE = re.compile(r"<ipython-input-(\d+)-")

Path = tuple[tuple[str, int], ...]  # from a scope to a statement: the name of each block, and an index in it
Function = Optional[tuple[str, int]]  # its name and its first line, or None for the top level


class Source:
    """A cell or a file, as it was when its code was compiled."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.file, self.text)

    @property
    def is_cell(self) -> bool:
        return bool(_CELL_FILE.match(self.file))

    def has_text_of(self, other: Source) -> bool:
        return self.text.rstrip("\n") == other.text.rstrip("\n")  # linecache adds a last newline

    def parse(self) -> ast.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has seen them when the code was first compiled
            return ast.parse(self.text, self.file)

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Nothing may change this tree."""
        return self.parse()

    @functools.cached_property
    def functions(self) -> dict[Function, tuple[ast.FunctionDef, tuple[Any, ...]]]:
        """Each function, with the classes and functions that it is defined in."""
        found: dict[Function, tuple[ast.FunctionDef, tuple[Any, ...]]] = {}

        def search(node: ast.AST, owners: tuple[Any, ...]) -> None:
            for _, child in children(node):
                if isinstance(child, ast.FunctionDef):
                    first_line = child.decorator_list[0].lineno if child.decorator_list else child.lineno
                    found[child.name, first_line] = child, owners
                search(child, (*owners, child) if isinstance(child, DEFINITIONS) else owners)

        search(self.tree, ())
        return found

    def scope(self, function: Function) -> Any:
        return self.functions[function][0] if function else self.tree

    def describe(self, line: int) -> str:
        cell = _CELL_FILE.match(self.file)
        return f"In[{cell[1]}] line {line}" if cell else f"{os.path.basename(self.file)} line {line}"


@dataclass(frozen=True)
class Place:
    """A statement, and perhaps a call in it that is under way."""

    source: Source
    function: Function
    path: Path
    call: int | None = None  # an index into `calls_in` of the statement

    @functools.cached_property
    def nodes(self) -> list[Any]:
        """The statements that the path leads through, outermost first."""
        return follow(self.source.scope(self.function), self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, (self.source, self.function, self.path, self.call)

    @property
    def statement(self) -> Any:
        return self.nodes[-1]

    def loops_around(self) -> list[Any]:
        """Return the loops in whose bodies the statement is, outermost first."""
        inside = zip(self.nodes, self.path[1:])
        return [node for node, (block, _) in inside if isinstance(node, LOOPS) and block == "body"]

    def describe(self) -> str:
        return describe(self.source, self.statement)


def describe(source: Source, statement: Any) -> str:
    first_line = ast.unparse(statement).partition("\n")[0].removesuffix(":")
    return f"`{first_line[:100]}` ({source.describe(statement.lineno)})"


def blocks(node: ast.AST) -> Iterator[tuple[str, list[Any]]]:
    for name in _BLOCKS:
        if isinstance(block := getattr(node, name, None), list):
            yield name, block


def children(node: ast.AST) -> Iterator[tuple[tuple[str, int], Any]]:
    for name, block in blocks(node):
        for index, child in enumerate(block):
            yield (name, index), child


def statements_in(node: ast.AST, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield all statements below a node, but none inside another function or class."""
    for step, child in children(node):
        yield (*path, step), child
        if not isinstance(child, DEFINITIONS):
            yield from statements_in(child, (*path, step))


def follow(scope: ast.AST, path: Path) -> list[Any]:
    nodes: list[Any] = [scope]
    for name, index in path:
        nodes.append(getattr(nodes[-1], name)[index])
    return nodes[1:]


def header_of(statement: ast.AST) -> list[Any]:
    """Return the parts of a statement that are not in its blocks, such as the condition of an `if`."""
    in_blocks = {id(child) for _, child in children(statement)}
    return [part for part in ast.iter_child_nodes(statement) if id(part) not in in_blocks]


def calls_in(statement: ast.AST) -> list[ast.Call]:
    return [node for part in header_of(statement) for node in ast.walk(part) if isinstance(node, ast.Call)]


def function_of(code: CodeType) -> Function:
    return None if code.co_name == "<module>" else (code.co_name, code.co_firstlineno)


# The source of running code

_of_files: dict[int, tuple[CodeType, Source]] = {}  # by the id of the code, which the entry keeps alive
_of_cells: dict[str, Source] = {}


def register(code: CodeType, source: Source) -> None:
    """A file may be edited later, so its code remembers the text that it came from."""
    for each in nested_code(code):
        _of_files[id(each)] = each, source


def of_cell(file: str) -> Source:
    """The name of a cell's file holds a hash of its text."""
    if file not in _of_cells or not _of_cells[file].text:  # a restore may bring the text later
        _of_cells[file] = Source(file, "".join(linecache.getlines(file)))
    return _of_cells[file]


def source_of(code: CodeType) -> Source | None:
    """Return None for an installed package's code, and for any other whose text is not known."""
    if _CELL_FILE.match(code.co_filename):
        return of_cell(code.co_filename)
    return _of_files[id(code)][1] if id(code) in _of_files else None


# From an instruction to its statement


@dataclass(frozen=True)
class Span:
    """Where an instruction came from. Before Python 3.11, only its line is known."""

    line: int
    start: tuple[int, int] | None = None
    end: tuple[int, int] | None = None

    def is_in(self, node: Any) -> bool:
        if not hasattr(node, "lineno"):  # a `case` of a `match` statement
            return any(self.is_in(child) for _, child in children(node))
        if self.start is None or self.end is None:
            return bool(node.lineno <= self.line <= node.end_lineno)
        return (node.lineno, node.col_offset) <= self.start and self.end <= _end_of(node)

    def may_be(self, call: ast.Call) -> bool:
        return self.end == _end_of(call) if self.end else self.is_in(call)


def _end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def span_of(code: CodeType, instruction: int, line: int | None) -> Span:
    if hasattr(code, "co_positions"):
        first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
        if first is not None and last is not None and start is not None and end is not None:
            return Span(first, (first, start), (last, end))
    return Span(line or 0)


def places_at(code: CodeType, span: Span) -> list[Place]:
    """Return the statements that an instruction may belong to. There can be several only on one line."""
    source, function = source_of(code), function_of(code)
    if source is None or (function and function not in source.functions):
        return []
    found = []
    for path, node in statements_in(source.scope(function)):
        if not span.is_in(node):
            continue
        is_in_block = not isinstance(node, DEFINITIONS) and any(
            span.is_in(each) for _, each in children(node)
        )
        shares_the_line = span.start is None and node.__dict__.get("lineno") == span.line
        if not is_in_block or shares_the_line:
            found.append(Place(source, function, path))
    return found
