"""What a piece of the user's code reads, assigns and calls, as far as its syntax tells."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from ezpz_nb.loops import sources

# A call of one of these names draws no random number, enters no collective and changes no training state.
_HARMLESS_CALLS = frozenset(
    [
        "abs",
        "bool",
        "cpu",
        "detach",
        "dict",
        "float",
        "format",
        "get",
        "get_ipython",
        "get_rank",
        "get_world_size",
        "int",
        "isfinite",
        "isinstance",
        "isnan",
        "item",
        "join",
        "len",
        "list",
        "log",
        "max",
        "mean",
        "min",
        "numpy",
        "perf_counter",
        "print",
        "range",
        "repr",
        "round",
        "sleep",
        "str",
        "sum",
        "time",
        "to",
        "tolist",
        "tuple",
    ]
)


def name_of(call: ast.Call) -> str:
    """Return the last name of what is called, such as `step` for `optimizer.step()`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def with_effects(calls: Iterable[ast.Call]) -> list[ast.Call]:
    return [call for call in calls if name_of(call) not in _HARMLESS_CALLS]


def _names(nodes: Iterable[ast.AST], context: type) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node))
    return {each.id for each in found if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def read_by(nodes: Iterable[ast.AST]) -> set[str]:
    nodes = list(nodes)
    updated = (each.target for node in nodes for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    return _names(nodes, ast.Load) | _names(updated, ast.Store)


def assigned_by(nodes: Iterable[ast.AST]) -> set[str]:
    return _names(nodes, ast.Store)


def temporaries_of(loop: Any) -> set[str]:
    """Return the names that each iteration assigns before it reads them, such as `batch` and `loss`."""
    return assigned_by([loop]) - _read_before_assigned([loop], set())


def _read_before_assigned(statements: list[Any], assigned: set[str]) -> set[str]:
    """This adds to `assigned` the names that the statements are sure to assign."""
    found: set[str] = set()
    for statement in statements:
        is_definition = isinstance(statement, sources.DEFINITIONS)
        header = [statement] if is_definition else sources.header_of(statement)
        found |= read_by([statement] if isinstance(statement, ast.AugAssign) else header) - assigned
        if is_definition:
            continue
        if isinstance(statement, (ast.Assign, ast.With)):
            assigned |= assigned_by(header)
        for name, block in sources.blocks(statement):
            inside = assigned if isinstance(statement, ast.With) else set(assigned)
            if isinstance(statement, ast.For) and name == "body":
                inside |= assigned_by([statement.target])
            found |= _read_before_assigned(block, inside)
    return found
