"""Tells whether a variable that could not be saved takes tensors with it."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from ezpz_nb.state import walking
from ezpz_nb.state.code import is_from_cells
from ezpz_nb.state.walking import is_a

# Through the objects of these packages, nearly any object leads to all others in the process.
_LEAD_EVERYWHERE = ("IPython.", "ezpz_nb.engine.", "ezpz_nb.history.")


def holds_unsaved_tensors(value: Any, saved: Iterable[int], namespace: dict[str, Any]) -> bool:
    """`saved` has the ids of the objects that are in the snapshot. None of the user's code is run."""
    modules = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    skip = {*saved, id(namespace), *(id(vars(module)) for module in modules)}
    return any(any(map(_has_tensors, level)) for level in walking.reachable(value, skip, _referents_of))


def _has_tensors(item: Any) -> bool:
    """A model counts even if an optimizer has saved its parameters, since they have no names there."""
    if is_a(item, torch.nn.Module) and "training" in vars(item):
        own = chain(
            torch.nn.Module.parameters(item, recurse=False), torch.nn.Module.buffers(item, recurse=False)
        )
        return next(own, None) is not None
    return is_a(item, (torch.Tensor, torch.optim.Optimizer))


def _referents_of(kind: type) -> walking.Referents:
    module = str(kind.__module__)
    if issubclass(kind, type):
        return lambda cls: vars(cls).values() if is_from_cells(cls) else ()
    if issubclass(kind, types.ModuleType) or module.startswith(_LEAD_EVERYWHERE):
        return walking.nothing
    if module.startswith("torch.utils.data.") and hasattr(kind, "__next__"):
        return walking.nothing  # a loader's iterator has only the batches that it has read ahead
    return None
