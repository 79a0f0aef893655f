"""Deals with a DDP forward pass that a fault may have parted from its backward pass.

Nothing tells whether there is one. The user's next move does: another forward pass, or backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ezpz_nb.compat import ddp
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.recovery.gradients import Marks

# For each model that has not run since a fault: its hook, and if it was reset, its gradients at that time.
_watched: WeakKeyDictionary[Any, tuple[Any, Marks | None]] = WeakKeyDictionary()


def watch(model: Any, was_reset: bool) -> None:
    handle, marks = _watched.get(model) or (model.register_forward_pre_hook(_before_forward), None)
    _watched[model] = handle, Marks(model.parameters()) if was_reset else marks


def _before_forward(model: Any, *_: Any) -> None:
    if torch.is_grad_enabled() and model in _watched:
        _watched.pop(model)[0].remove()
        # A rank that still expects that backward pass would exchange gradients inside no_sync(), alone.
        if not model.require_backward_grad_sync:
            ddp.forget_reduction(model)


def check_before_update(parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
    for model, (_, marks) in list(_watched.items()):
        is_unaveraged = marks is not None and marks.changed(model.parameters())
        if is_unaveraged and not set(map(id, parameters())).isdisjoint(map(id, model.parameters())):
            raise EzpzError(
                "This update was not taken. Its gradients come from a forward pass that recovery has "
                "forgotten, so they were not averaged over the ranks. "
                "Run the step again from its forward pass."
            )
