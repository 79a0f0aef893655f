"""The one global name through which rewritten code reaches the tracker."""

from __future__ import annotations

import builtins
import types
from typing import Any

import torch

from ezpz_nb.compat import autograd

NAME = "__ezpz_loops__"


class Hooks:
    """The tracker adds its methods as attributes, and each loop adds two flags. See `rewriting.py`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends a function's globals with it. Wherever it arrives, its plain loops run.
        return types.SimpleNamespace, (), {"is_off": True.__bool__}


hooks: Any = Hooks()
hooks.is_off = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", autograd.is_compiling)
hooks.has_marks = False


def provide(scope: dict[str, Any]) -> None:
    """Call this before rewritten code runs with these globals."""
    scope[NAME] = hooks
    setattr(builtins, NAME, hooks)  # for a function that is copied with other globals
