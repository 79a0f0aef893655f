"""The names that a piece of code assigns or reads, in any of its scopes."""

from __future__ import annotations

import ast

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def assigned_names(code: ast.AST) -> set[str]:
    """Return the names of its variables, functions and classes."""
    defined = {node.name for node in ast.walk(code) if isinstance(node, _DEFINITIONS)}
    return defined | _variables(code, ast.Store)


def read_names(code: ast.AST) -> set[str]:
    return _variables(code, ast.Load)


def all_names(code: ast.AST) -> set[str]:
    """Return every name that it assigns, reads, deletes or imports."""
    imported = {node.asname or node.name for node in ast.walk(code) if isinstance(node, ast.alias)}
    return imported | assigned_names(code) | _variables(code, (ast.Load, ast.Del))


def _variables(code: ast.AST, use: type | tuple[type, ...]) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
