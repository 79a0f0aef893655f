"""Leaves the gradients of a failed iteration for the user to look at, but out of the next update."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.versions import changes_of
from ezpz_nb.dist import placement
from ezpz_nb.dist.logs import notice
from ezpz_nb.recovery.parts import Part
from ezpz_nb.state.tensors import local

_DROPPED = "The gradients that the failed cell left were dropped, so accumulation starts afresh."
# By the id of a parameter: the parameter, and the gradient that the failed cell left on it.
_stale: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = {}
# By their ids: the parameters whose gradients were dropped, until it is known whether they are still trained.
_unreported: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_forward_hooks: weakref.WeakKeyDictionary[torch.nn.Module, Any] = weakref.WeakKeyDictionary()  # their handles


class GradientWatch:
    """Tells whether gradients have changed since it was made, without keeping them alive."""

    def __init__(self, parameters: Iterable[torch.Tensor] = ()) -> None:
        gradients = {id(each): each.grad for each in parameters}
        self._seen = {
            key: (weakref.ref(gradient), changes_of(gradient))
            for key, gradient in gradients.items()
            if gradient is not None
        }

    def have_changed(self, parameters: Iterable[torch.Tensor]) -> bool:
        for parameter in parameters:
            if parameter.grad is None:
                continue
            if id(parameter) not in self._seen:
                return True
            gradient, change_count = self._seen[id(parameter)]
            if gradient() is not parameter.grad or change_count != changes_of(parameter.grad):
                return True
        return False


def mark_stale(parameters: Iterable[torch.Tensor]) -> None:
    """Have the present gradients of these parameters dropped before the next backward pass or update."""
    for parameter in parameters:
        if parameter.grad is not None:
            _stale[id(parameter)] = (weakref.ref(parameter), weakref.ref(parameter.grad))
    if _stale and not hasattr(torch.autograd.backward, "drops_stale_gradients"):
        _intercept_backward()


def settle(keep: bool) -> None:
    """The failed cell goes on. It either needs its gradients after all, or computes them again."""
    if not keep:
        _drop(list(_stale), zeros=True)
    _stale.clear()
    _unreported.clear()


def is_stale(parameter: torch.Tensor) -> bool:
    return id(parameter) in _stale and _stale[id(parameter)][1]() is parameter.grad


def drop_before_update(optimizer: Part) -> None:
    if _stale and _drop([id(each) for each in optimizer.parameters()], zeros=True):
        _say("This update leaves out the gradients of the cell that failed: run backward again first.")
    elif _unreported and any(id(each) in _unreported for each in optimizer.parameters()):
        _say(_DROPPED)
    _unreported.clear()


def drop_before_forward(model: torch.nn.Module) -> None:
    if model not in _forward_hooks:
        _forward_hooks[model] = model.register_forward_pre_hook(drop_once)


def drop_once(model: torch.nn.Module, *_: Any) -> None:
    if handle := _forward_hooks.pop(model, None):  # a model that was restored has the hook, but no handle
        handle.remove()
        if _drop([id(each) for each in model.parameters()], zeros=False):
            _say(_DROPPED)


def _intercept_backward() -> None:
    # A hook on each parameter would not do, since FSDP adds to the gradients of its shards outside autograd.
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*arguments: Any, **options: Any) -> Any:
        if torch.autograd.backward is backward:
            torch.autograd.backward = original
        dropped = _drop(list(_stale), zeros=False)
        result = pass_on(original, *arguments, **options)
        if any(each.grad is not None for each in dropped):
            _say(_DROPPED)
        else:
            # The pass was of another model, or FSDP holds its gradients back. The next update tells which.
            _unreported.update({id(each): each for each in dropped})
        return result

    vars(backward)["drops_stale_gradients"] = True
    torch.autograd.backward = backward


def _drop(parameter_ids: list[int], zeros: bool) -> list[torch.Tensor]:
    """Return the parameters whose stale gradients had values.

    Those that the user has zeroed may be meant to stay in place, so they are dropped only with `zeros`.
    """
    dropped = []
    for key in parameter_ids:
        if key not in _stale:
            continue
        parameter, gradient = (reference() for reference in _stale.pop(key))
        if parameter is None or gradient is None or parameter.grad is not gradient:
            continue
        has_values = gradient.is_sparse or bool(local(gradient).any())
        if has_values or zeros:
            parameter.grad = None
        if has_values:
            dropped.append(parameter)
    return dropped


def _say(text: str) -> None:
    if placement.current().rank == 0:
        notice(text)
