"""Pickles what `torch.compile` returns as the call that made it, since torch keeps no record of that."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from ezpz_nb.compat.spellings import COMPILED_CALL, COMPILED_MODULE

_CALL = "ezpz_nb_compiled"


def watch() -> None:
    compile_ = torch.compile

    @functools.wraps(compile_)
    def noted(model: Any = None, **options: Any) -> Any:
        result = compile_(model, **options)
        if model is not None and result is not model:
            vars(result)[_CALL] = (id(result), model, options)  # functools.wraps copies it to other functions
        return result

    torch.compile = noted


def reduce(value: Any) -> Any:
    """For a function or a module."""
    own = vars(value)
    if own.get(_CALL, (None,))[0] == id(value):
        hooks = {name: each for name, each in own.items() if "hook" in name or name == "training"}
        return _compile, own[_CALL][1:], hooks, None, None, _fill
    if type(value) is types.FunctionType:
        if not value.__code__.co_filename.endswith("_dynamo/eval_frame.py") or "__wrapped__" not in own:
            return NotImplemented
        if any(name.endswith("dynamo_disable") for name in own):
            return torch.compiler.disable, (own["__wrapped__"],)
    elif own.get(COMPILED_CALL):  # Module.compile() sets it, and Module.__getstate__ drops it
        return _blank, (type(value),), own, None, None, _fill
    elif type(value).__name__ != "OptimizedModule" or not hasattr(value, COMPILED_MODULE):
        return NotImplemented
    raise TypeError(
        "it holds a compiled object that torch.compile did not return: compile the original again"
    )


def _compile(model: Any, options: dict[str, Any]) -> Any:
    return torch.compile(model, **options)


def _blank(kind: Any) -> Any:
    return kind.__new__(kind)


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
