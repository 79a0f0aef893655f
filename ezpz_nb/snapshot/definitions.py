"""Tells, from the cells' source, which names hold code that cannot differ between ranks."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Walk what runs when a statement does: not the bodies of functions, nor annotations."""
    yield node
    for name, value in ast.iter_fields(node):
        if name not in ("annotation", "returns") and not (name == "body" and isinstance(node, _SCOPES)):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _evaluated(child)


def _bound(node: ast.AST) -> Iterator[str]:
    """Yield the names that it sets or deletes."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif (
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.value, ast.Name)
    ):
        yield node.value.id  # setting an attribute changes the object too
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _is_plain(statement: ast.stmt, code: set[str], data: set[str]) -> bool:
    """Whether it defines or imports, and reads nothing but code while it does."""
    is_lambda = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Lambda)
    if not is_lambda and not isinstance(statement, (*_SCOPES, ast.ClassDef, ast.Import, ast.ImportFrom)):
        return False
    nodes = list(_evaluated(statement))
    decorators = [each for node in nodes for each in getattr(node, "decorator_list", ())]
    inner = {name for node in nodes if node is not statement for name in _bound(node)}
    harmless = code | inner | (vars(builtins).keys() - data)
    for node in nodes:
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Attribute):  # os.environ["RANK"]
            return False
        if isinstance(node, ast.Call) and node not in decorators and getattr(node.func, "id", "") != "field":
            return False
        if isinstance(node, ast.Name) and node.id not in harmless:
            return False
    return True


def plain_names(cells: Iterable[tuple[str, bool]], known: Iterable[str]) -> set[str]:
    """`cells` are sources, oldest first, each with whether all ranks ran it. `known` held code before."""
    code, bound = set(known), set[str]()
    for source, everywhere in cells:
        try:
            tree = ast.parse(source)
        except SyntaxError:  # so it never ran
            continue
        for statement in tree.body:
            names = set(_bound(statement))
            if everywhere and _is_plain(statement, code, bound):
                code |= names
            else:
                code -= names
            bound |= names
        code -= {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    return code
