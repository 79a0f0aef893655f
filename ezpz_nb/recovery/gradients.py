"""Keeps the gradients of a failed iteration for the user to look at, and out of the next update."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.versions import changes
from ezpz_nb.dist import placement
from ezpz_nb.dist.logs import notice
from ezpz_nb.recovery.parts import Part
from ezpz_nb.recovery.tensors import local

_AFRESH = "The gradients that the failed cell left were dropped, so accumulation starts afresh."
_stale: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = {}  # parameter, gradient


class Marks:
    """Tells whether gradients have changed since it was made, without keeping them alive."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._seen = {
            id(p): (weakref.ref(p.grad), changes([p.grad])) for p in parameters if p.grad is not None
        }

    def changed(self, parameters: Iterable[torch.Tensor]) -> bool:
        for parameter in parameters:
            if parameter.grad is not None:
                gradient, count = self._seen.get(id(parameter), (lambda: None, 0))
                if gradient() is not parameter.grad or count != changes([parameter.grad]):
                    return True
        return False


def mark_stale(parameters: Iterable[torch.Tensor]) -> None:
    """Have these parameters' present gradients dropped ahead of the next backward pass or update."""
    _stale.update({id(p): (weakref.ref(p), weakref.ref(p.grad)) for p in parameters if p.grad is not None})
    if _stale and not hasattr(torch.autograd.backward, "drops_stale_gradients"):
        _intercept_backward()


def is_stale(parameter: torch.Tensor) -> bool:
    return id(parameter) in _stale and _stale[id(parameter)][1]() is parameter.grad


def drop_before_update(optimizer: Part) -> None:
    if _stale and _drop([id(each) for each in optimizer.parameters()], zeros=True):
        _say("This update leaves out the gradients of the cell that failed: run backward again first.")


def drop_before_forward(wrapper: torch.nn.Module) -> None:
    """FullyShardedDataParallel takes the gradients into its flat parameters as its forward pass begins."""

    def hook(*_: Any) -> None:
        handle.remove()
        if _drop([id(each) for each in wrapper.parameters()], zeros=False):
            _say(_AFRESH)

    handle = wrapper.register_forward_pre_hook(hook)


def _intercept_backward() -> None:
    # A hook on each parameter would not do: FSDP adds to its shards' gradients outside autograd.
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*arguments: Any, **options: Any) -> Any:
        if torch.autograd.backward is backward:
            torch.autograd.backward = original
        if _drop(list(_stale), zeros=False):
            _say(_AFRESH)
        return pass_on(original, *arguments, **options)

    vars(backward)["drops_stale_gradients"] = True
    torch.autograd.backward = backward


def _drop(keys: list[int], zeros: bool) -> bool:
    """Return whether any had values. Gradients that the user has zeroed may be meant to stay in place."""
    dropped = False
    for key in filter(_stale.__contains__, keys):
        parameter, gradient = (reference() for reference in _stale.pop(key))
        if parameter is not None and gradient is not None and parameter.grad is gradient:
            has_values = gradient.is_sparse or bool(local(gradient).any())
            parameter.grad = None if has_values or zeros else gradient
            dropped = dropped or has_values
    return dropped


def _say(text: str) -> None:
    if placement.current().rank == 0:
        notice(text)
