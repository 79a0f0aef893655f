"""Where a cell's loops stand at a logged step, and whether a cell that runs again goes on from there."""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import re
import sysconfig
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from types import FrameType
from typing import Any

import ezpz_nb

_NOT_THE_USERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(ezpz_nb.__file__) + os.sep)
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")

Key = tuple[str, int, str]  # a function, the line of a loop in it, and a variable
_STEP: Key = ("", 0, "the logged step")


@dataclass(frozen=True)
class Place:
    step: int
    counters: dict[Key, int] = field(default_factory=dict)  # outermost first
    passes: tuple[Key, ...] = ()  # loops over something that does not know how far they have come


@dataclass(frozen=True)
class Verdict:
    starts_over: bool = False
    text: str = ""  # what the user should know; nothing if all is well


def place_of(frame: FrameType | None, step: int) -> Place:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    counters, passes = {}, []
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
            if not found and isinstance(loop, ast.For) and isinstance(loop.iter, (ast.Name, ast.Attribute)):
                passes.append((*where, f"`{ast.unparse(loop.iter)}`"))
    return Place(step, counters, tuple(passes))


def _loops_around(frame: FrameType) -> list[ast.For | ast.While]:
    file = frame.f_code.co_filename
    if file.startswith(_NOT_THE_USERS) or _INSTALLED.search(file):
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


def judge(first: Place, saved: Place, now: Place) -> Verdict:
    """Compare the cell's first log ever, its snapshot, and its first log on that snapshot."""
    began, then, again = ({**place.counters, _STEP: place.step} for place in (first, saved, now))
    has_moved = False  # an outer loop has, and kept its place
    for key in (key for key in then if key in again):
        start = began.get(key, min(again[key], 0))
        if again[key] == then[key]:
            has_moved |= then[key] != start or key not in began
            continue
        if abs(again[key] - start) >= abs(then[key] - start):
            break
        change = f"{key[2]} is {again[key]}, and was {then[key]} in the snapshot"
        if again[key] == start and not has_moved:
            return Verdict(True, change)
        return Verdict(False, f"{change}. Unless the cell loads a checkpoint, those steps are taken twice.")
    else:
        if again == then:
            return Verdict(False, f"Step {now.step} is logged again, so it may have been taken twice.")
    if now.counters and now.counters == first.counters and not now.counters.keys() & saved.counters.keys():
        return Verdict(True, f"it is in the loop of line {next(iter(now.counters))[1]} again")
    if repeated := [key[2] for key in now.passes if key in saved.passes]:
        return Verdict(
            False,
            f"The loop over {repeated[0]} begins its pass again, so batches are repeated. "
            "A backend's loader(), or any with a state_dict, goes on from its batch.",
        )
    return Verdict()
