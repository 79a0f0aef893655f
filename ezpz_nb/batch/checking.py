"""Tells from a notebook's text whether its training could go on in the next job."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from ezpz_nb.loops.names import name_of
from ezpz_nb.protocol.errors import UsageError

_CELL_MAGICS = re.compile(r"(?m)^[^\S\n]*%%(distributed|time)\b.*")
_WITHOUT_RECOVERY = re.compile(r"(?m)^[^\S\n]*%ezpz_cluster\b[^#\n]*--no-recovery")
_TRAINING_CALLS = ("backward", "step")


def require_resumable(notebook: Any) -> None:
    """Raise if the text shows that `--requeue` would be of no use. Much shows only when the cells run."""
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    if any(map(_WITHOUT_RECOVERY.search, sources)):
        raise UsageError(
            "With --no-recovery no loop is tracked, so the next job could not go on: take that flag out of "
            "the notebook's %ezpz_cluster line, or submit without --requeue."
        )
    trees = dict(_parsed(sources))
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    generators = {name for name, node in functions.items() if name != "__iter__" and _yields(node)}
    made_by = {
        ast.unparse(node.targets[0]): generator
        for node in nodes
        if isinstance(node, ast.Assign) and (generator := _generator_in(node.value, generators, {}))
    }
    for number, tree in trees.items():
        for loop in ast.walk(tree):
            if not isinstance(loop, (ast.For, ast.While)) or not _trains(loop, functions):
                continue
            fetched = [call.args[0] for call in _calls_in(loop) if name_of(call) == "next" and call.args]
            for iterable in [loop.iter, *fetched] if isinstance(loop, ast.For) else fetched:
                if generator := _generator_in(iterable, generators, made_by):
                    raise UsageError(
                        f"The next job could not go on with the loop in line {loop.lineno} of cell {number}: "
                        f"its batches come from the generator {generator}, which no snapshot can hold. Loop "
                        "over the DataLoader itself, or over an object with __next__, or submit "
                        "without --requeue."
                    )


def _parsed(sources: list[str]) -> Iterator[tuple[int, ast.Module]]:
    for number, source in enumerate(sources, 1):
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # A comment keeps the line, where IPython would drop a blank one.
            yield number, ast.parse(TransformerManager().transform_cell(_CELL_MAGICS.sub("#", source)))


def _yields(function: ast.FunctionDef) -> bool:
    return not function.decorator_list and any(
        isinstance(each, (ast.Yield, ast.YieldFrom)) for each in ast.walk(function)
    )


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


def _trains(node: ast.AST, functions: dict[str, ast.FunctionDef]) -> bool:
    called = {*map(name_of, _calls_in(node))}
    others = {name: each for name, each in functions.items() if name not in called}
    return not called.isdisjoint(_TRAINING_CALLS) or any(
        _trains(functions[name], others) for name in called & functions.keys()
    )


def _generator_in(value: ast.AST, generators: set[str], made_by: dict[str, str]) -> str | None:
    """Name the generator that an expression gives, even inside a wrapper such as `enumerate`."""
    if isinstance(value, ast.GeneratorExp):
        return f"`{ast.unparse(value)[:60]}`"
    if not isinstance(value, ast.Call):
        return made_by.get(ast.unparse(value))
    if name_of(value) in generators:
        return f"{name_of(value)}()"
    if name_of(value) in ("enumerate", "zip", "islice", "tqdm", "iter"):
        return next(filter(None, (_generator_in(each, generators, made_by) for each in value.args)), None)
    return None
