"""The private state of tensors and data loaders that pickling has to add or leave out."""

from __future__ import annotations

from typing import Any

from ezpz_nb.compat.abilities import SAVE_HOOKS


def hooks_of(tensor: Any) -> dict[str, Any]:
    """Return the dicts of its hooks by attribute. They are not copied, since the handles refer to them."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks") if SAVE_HOOKS.on else ()
    return {name: hooks for name in names if (hooks := getattr(tensor, name))}


def attributes_of(tensor: Any) -> dict[str, Any]:
    """Leave out the node of the autograd graph that a flat parameter holds from forward to backward."""
    return {name: each for name, each in vars(tensor).items() if name != "_post_backward_hook_state"}


def reduce_loader(loader: Any) -> Any:
    """Leave out the iterator through which a loader holds on to its persistent workers."""
    make, arguments, state, *rest = loader.__reduce_ex__(5)
    if isinstance(state, dict):
        state = {**state, "_iterator": None}
    return make, arguments, state, *rest
