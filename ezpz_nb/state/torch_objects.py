"""How to pickle the objects of torch that its own pickling refuses, or brings back changed.

Importing this module imports torch.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ezpz_nb.compat import pickling
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.state import rebuilding, tensors
from ezpz_nb.state.walking import is_a


def reduce(value: Any) -> Any:
    """Act as a pickler's `reducer_override`, for anything but a tensor."""
    kind = type(value)
    if kind is torch.Generator:
        return rebuilding.generator, (value.device, value.get_state())
    if issubclass(kind, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
        # That __getstate__ drops the hooks, a subclass's attributes, and what a scheduler has put there.
        return rebuilding.optimizer, (kind,), vars(value), None, None, rebuilding.fill_dict
    if kind is types.MethodType and _is_method_of_optimizer(value):
        return rebuilding.method, (value.__self__, value.__name__)
    if issubclass(kind, DataLoader):
        return pickling.reduce_loader(value)
    if is_kind(value, "torch.", "GradScaler"):
        return rebuilding.new, (kind,), _between_iterations(value), None, None, rebuilding.fill_dict
    return NotImplemented


def _is_method_of_optimizer(method: Any) -> bool:
    owner, name = method.__self__, getattr(method, "__name__", "")
    return is_a(owner, torch.optim.Optimizer) and getattr(type(owner), name, None) is method.__func__


def _between_iterations(scaler: Any) -> dict[str, Any]:
    """Return a scaler's attributes, without its record of what each optimizer has done in this iteration."""
    return {
        name: defaultdict(value.default_factory) if type(value) is defaultdict else value
        for name, value in vars(scaler).items()
    }


def is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # it is a view whose base has been changed in place since
        return False


def hooks_of(tensor: torch.Tensor) -> dict[str, Any]:
    return pickling.hooks_of(tensor) if is_leaf(tensor) else {}


def reduce_to_values(tensor: torch.Tensor, values: Any, attributes: Any, hooks: dict[str, Any]) -> Any:
    """Pickle a tensor as one that has these values, attributes and hooks, and no gradient."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)  # which torch also makes true for a DTensor
    arguments = (values, is_parameter, tensor.requires_grad)
    if not attributes and not hooks:
        return rebuilding.tensor_with_values, arguments
    return (
        rebuilding.tensor_with_values,
        arguments,
        (attributes, None, hooks),
        None,
        None,
        rebuilding.fill_tensor,
    )


def reduce_with_hooks(tensor: torch.Tensor, hooks: dict[str, Any]) -> Any:
    """torch's own pickling is right for a tensor, except that it drops the hooks."""
    if hooks and type(tensor) in tensors.PLAIN_CLASSES:
        return reduce_to_values(tensor, tensor.detach(), pickling.attributes_of(tensor), hooks)
    return NotImplemented


def reduce_exactly(tensor: Any, stores_gradient: Callable[[torch.Tensor], bool]) -> Any:
    """Pickle a tensor with its device and its gradient. The pickler must treat storages as persistent."""
    if tensors.is_awaited(tensor):
        return rebuilding.same, (tensor.wait(),)
    # The graph behind a result is lost. Without requires_grad, a backward pass says so and is not silent.
    leaf = is_leaf(tensor)
    requires_grad = leaf and tensor.requires_grad
    gradient = tensor.grad if leaf and stores_gradient(tensor) else None

    def with_state(make: Any, arguments: Any, attributes: dict[str, Any]) -> Any:
        return make, arguments, (attributes, gradient, hooks_of(tensor)), None, None, rebuilding.fill_tensor

    # torch itself cannot pickle a DTensor that has an offset.
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        names, context = tensor.__tensor_flatten__()
        flattened = ({name: getattr(tensor, name) for name in names}, context, tensor.shape, tensor.stride())
        return with_state(rebuilding.tensor_subclass, (type(tensor), flattened, requires_grad), vars(tensor))
    if not is_stored_as_view(tensor):
        reduced = (tensor if leaf else tensor.detach()).__reduce_ex__(5)
        return with_state(reduced[0], reduced[1], {}) if len(reduced) == 2 else reduced
    view = (
        tensor.untyped_storage(),
        tensor.dtype,
        tensor.storage_offset(),
        tuple(tensor.shape),
        tensor.stride(),
    )
    arguments = (*view, type(tensor) is torch.nn.Parameter, requires_grad)
    return with_state(rebuilding.tensor, arguments, pickling.attributes_of(tensor))


def is_stored_as_view(tensor: torch.Tensor) -> bool:
    """Whether the bytes of its storage are its values, with no conjugation or negation still to apply."""
    return tensors.is_plain(tensor) and not tensor.is_conj() and not tensor.is_neg()
