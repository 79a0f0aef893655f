"""Where a cell's loops stand at a logged step, and whether a cell that runs again goes on from there."""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from types import FrameType
from typing import Any

import ezpz_nb
from ezpz_nb.system.imports import is_library

_OURS = os.path.dirname(ezpz_nb.__file__) + os.sep

Key = tuple[str, int, str]  # a function, the line of a loop in it, and a variable
_STEP: Key = ("", 0, "the logged step")


@dataclass(frozen=True)
class Place:
    step: int
    counters: dict[Key, int] = field(default_factory=dict)  # outermost first
    passes: tuple[Key, ...] = ()  # loops over something that does not know how far they have come
    inputs: tuple[int, ...] = ()  # the numbers from which those were made, as `step` in `data[step:]`


def place_of(frame: FrameType | None, step: int) -> Place:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    counters, passes, inputs = {}, [], []
    for frame in reversed(frames):
        for loop in _loops_around(frame):
            names, where = {**frame.f_globals, **frame.f_locals}, (frame.f_code.co_name, loop.lineno)
            if isinstance(loop, ast.While):
                counted = _values(loop.test, names)
            elif any(map(_keeps_its_place, _values(loop.iter, names).values())):
                continue  # enumerate() counts from 0 again, although the batches go on
            else:
                counted = _values(loop.target, names)
            found = {(*where, f"`{name}`"): int(value) for name, value in counted.items() if _is_count(value)}
            counters.update(found)
            if not found and isinstance(loop, ast.For):
                passes.append((*where, f"`{ast.unparse(loop.iter)}`"))
                inputs += [int(each) for each in _values(loop.iter, names).values() if _is_count(each)]
    return Place(step, counters, tuple(passes), tuple(inputs))


def _loops_around(frame: FrameType) -> list[ast.For | ast.While]:
    file = frame.f_code.co_filename
    if file.startswith(_OURS) or is_library(file):
        return []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has had them
            pending: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
    except (SyntaxError, ValueError):
        return []
    loops: list[ast.For | ast.While] = []
    while pending:
        node = pending.pop()
        if not getattr(node, "lineno", 0) <= frame.f_lineno <= getattr(node, "end_lineno", frame.f_lineno):
            continue
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            loops = []  # those outside it belong to another frame
        elif isinstance(node, (ast.For, ast.While)):
            loops.append(node)
        pending.extend(ast.iter_child_nodes(node))
    return loops


def _values(tree: ast.AST, names: dict[str, Any]) -> dict[str, Any]:
    """The variables in an expression, and their attributes, as in `state.step`."""
    found = {}
    for node in ast.walk(tree):
        with contextlib.suppress(Exception):
            if isinstance(node, ast.Name):
                found[node.id] = names[node.id]
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                found[ast.unparse(node)] = getattr(names[node.value.id], node.attr)
    return found


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _keeps_its_place(value: Any) -> bool:
    from ezpz_nb.backends.data import ShardedLoader

    is_stateful = hasattr(type(value), "state_dict") and hasattr(type(value), "__iter__")
    return isinstance(value, (ShardedLoader, Iterator)) or is_stateful and not hasattr(value, "forward")


def what_is_repeated(first: Place, saved: Place, now: Place) -> str:
    """Compare the cell's first log ever, its snapshot, and its first log on that. Empty if all is well."""
    began, then, again = ({**place.counters, _STEP: place.step} for place in (first, saved, now))
    for key in (key for key in then if key in again and again[key] != then[key]):
        start = began.get(key, min(again[key], 0))
        if abs(again[key] - start) < abs(then[key] - start):
            return f"{key[2]} is {again[key]}, and was {then[key]} in the snapshot"
        break  # it has moved on, so the loops inside it may begin again
    if again == then:
        return f"step {now.step} is logged again"
    if now.counters and now.counters == first.counters and not now.counters.keys() & saved.counters.keys():
        return f"it is in the loop of line {next(iter(now.counters))[1]} again"
    repeated = [key[2] for key in now.passes if key in saved.passes]
    if repeated and now.inputs == saved.inputs:
        return f"the loop over {repeated[0]} begins its pass again"
    return ""
