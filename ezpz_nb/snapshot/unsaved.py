"""Tells whether a variable that could not be saved takes tensors with it."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Container, Iterable
from itertools import chain
from typing import Any

import torch

# Through these, nearly any object leads to all others in the process.
_OWN_MACHINERY = ("IPython.", "ezpz_nb.engine.", "ezpz_nb.history.")


def holds_unsaved_tensors(value: Any, saved: Container[int], namespace: dict[str, Any]) -> bool:
    """`saved` has the ids of the objects that are in the snapshot. None of the user's code is run."""
    modules = (each for each in list(sys.modules.values()) if type(each) is types.ModuleType)
    seen, waiting = {id(namespace), *(id(vars(each)) for each in modules)}, [value]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or id(item) in saved:
            continue
        seen.add(id(item))
        if _has_tensors(item):
            return True
        waiting += _held_by(item)
    return False


def _has_tensors(item: Any) -> bool:
    """A model is lost even if an optimizer has saved its parameters, since they have no names there."""
    if issubclass(type(item), torch.nn.Module) and "training" in vars(item):
        tensors = chain(torch.nn.Module.parameters(item, False), torch.nn.Module.buffers(item, False))
        return next(tensors, None) is not None
    return issubclass(type(item), (torch.Tensor, torch.optim.Optimizer))


def _held_by(item: Any) -> Iterable[Any]:
    kind = type(item)
    if issubclass(kind, type):
        return vars(item).values() if vars(item).get("__module__") == "__main__" else ()
    if issubclass(kind, types.ModuleType) or str(kind.__module__).startswith(_OWN_MACHINERY):
        return ()
    if str(kind.__module__).startswith("torch.utils.data.") and hasattr(kind, "__next__"):
        return ()  # a loader's iterator has only batches that were read ahead
    return filter(gc.is_tracked, gc.get_referents(item))
