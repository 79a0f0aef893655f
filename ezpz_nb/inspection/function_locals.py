"""Lets a pull or an inspection name the locals of a function that was cut off, or is being held."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

Locals = Mapping[str, Mapping[str, Any]]  # by the name of the function, outermost first


def with_locals(variables: dict[str, Any], by_function: Locals) -> dict[str, Any]:
    """A local goes by its own name, unless a variable or an outer function's local has that name."""
    if not by_function:
        return variables
    found: dict[str, Any] = {}
    for own in reversed(list(by_function.values())):
        found.update(own)
    return {**found, **variables}


def resolve(expression: str, variables: dict[str, Any], by_function: Locals) -> tuple[str, dict[str, Any]]:
    """Return an expression and its namespace, in which `main.model` means the local `model` of `main`."""
    namespace = with_locals(variables, by_function)
    if not by_function:
        return expression, namespace

    class Resolver(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> Any:
            function = node.value.id if isinstance(node.value, ast.Name) else ""
            if node.attr not in by_function.get(function, ()):
                return self.generic_visit(node)
            name = f"{function}__{node.attr}"
            namespace[name] = by_function[function][node.attr]
            return ast.Name(name, ast.Load())

    return ast.unparse(Resolver().visit(ast.parse(expression, mode="eval"))), namespace
