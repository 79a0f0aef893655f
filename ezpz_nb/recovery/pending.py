"""Deals with a replica's forward pass that a fault may have parted from its backward pass.

Nothing tells whether there is such a pass. It shows in what the user runs next: another forward pass, or
the backward pass that belongs to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ezpz_nb import frameworks
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.recovery.gradients import GradientWatch


@dataclass
class _Watch:
    hook: Any  # its handle
    gradients_at_reset: GradientWatch | None = None


_watched: WeakKeyDictionary[Any, _Watch] = WeakKeyDictionary()  # the models that have not run since a fault


def watch(model: Any, was_reset: bool) -> None:
    if model not in _watched:
        _watched[model] = _Watch(model.register_forward_pre_hook(before_forward))
    if was_reset:
        _watched[model].gradients_at_reset = GradientWatch(model.parameters())


def note_new_wrapper(model: Any) -> None:
    """The user may wrap the same module again, and run the next forward pass through the new wrapper."""
    if _watched and any(_share_parameters(old, model.parameters()) for old in list(_watched)):
        watch(model, was_reset=False)


def _share_parameters(model: Any, parameters: Iterable[torch.Tensor]) -> bool:
    return not set(map(id, parameters)).isdisjoint(map(id, model.parameters()))


def before_forward(model: Any, *_: Any) -> None:
    if torch.is_grad_enabled() and model in _watched:
        _watched.pop(model).hook.remove()
        for other, watched in list(_watched.items()):
            if _share_parameters(other, model.parameters()):
                watched.gradients_at_reset = None
        adapter = frameworks.model_of(model)
        assert isinstance(adapter, frameworks.ReplicaAdapter)
        adapter.before_first_forward()


def check_before_update(list_parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
    """Refuse gradients that a backward pass has made since a reset, with no forward pass in between."""
    for model, watched in list(_watched.items()):
        at_reset = watched.gradients_at_reset
        if at_reset is None or not at_reset.have_changed(model.parameters()):
            continue
        if _share_parameters(model, list_parameters()):
            raise EzpzError(
                "This update was not taken. Its gradients come from a forward pass that recovery has "
                "forgotten, so they were not averaged over the ranks. "
                "Run the step again from its forward pass."
            )
