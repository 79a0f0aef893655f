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

from ezpz_nb.compat import parametrizations, pickling, torchscript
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
    if issubclass(kind, torch.nn.Module):
        return _reduce_module(value)
    if kind.__module__ == "torch._ops" and kind.__name__ in ("OpOverload", "OpOverloadPacket"):
        return rebuilding.torch_operator, (str(value),)
    if kind.__name__ == "ScriptFunction" and kind.__module__.startswith("torch."):
        return rebuilding.scripted_function, torchscript.take_function_apart(value)
    if is_kind(value, "torch.", "GradScaler"):
        return rebuilding.new, (kind,), _between_iterations(value), None, None, rebuilding.fill_dict
    return NotImplemented


def reduce_class(cls: type) -> Any:
    """Return None unless torch has made this class for one module."""
    parts = parametrizations.take_class_apart(cls)
    return parts and (rebuilding.parametrized_class, parts)


def _reduce_module(module: torch.nn.Module) -> Any:
    kind = type(module)
    if is_kind(module, "torch.jit", "RecursiveScriptModule"):
        archive, state = torchscript.take_module_apart(module)
        return rebuilding.scripted_module, (archive,), state, None, None, rebuilding.fill_scripted_module
    if is_kind(module, "torch.jit", "ScriptModule"):  # such as a traced one, which wraps one of the above
        attributes = torchscript.without_compiled_methods(vars(module))
        return rebuilding.new, (kind,), attributes, None, None, rebuilding.fill_dict
    if is_kind(module, "torch.fx", "GraphModule") and len(reduced := module.__reduce_ex__(5)) == 2:
        # It is traced again when it is loaded, which drops its hooks and all that its graph does not use.
        state = {name: vars(module)[name] for name in vars(torch.nn.Module())}
        return *reduced, state, None, None, rebuilding.fill_dict
    if parametrizations.is_parametrized(kind):
        return rebuilding.new, (kind,), parametrizations.state_of(module)
    if kind.__module__.startswith("torch.ao.") and kind.__setstate__ is not torch.nn.Module.__setstate__:
        # A quantized convolution would come back without its hooks, and without all else that a module has.
        return rebuilding.new, (kind,), vars(module), None, None, rebuilding.fill_dict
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
    return pickling.hooks_of(tensor) if not is_lazy(tensor) and is_leaf(tensor) else {}


def reduce_to_values(tensor: torch.Tensor, values: Any, attributes: Any, hooks: dict[str, Any]) -> Any:
    """Pickle a tensor as one that has these values, attributes and hooks, and no gradient."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)  # which torch also makes true for a DTensor
    reduced: Any = rebuilding.tensor_with_values, (values, is_parameter, tensor.requires_grad)
    if is_parameter_subclass(tensor):
        reduced = rebuilding.parameter_subclass, (type(tensor), values, tensor.requires_grad)
    if not attributes and not hooks:
        return reduced
    return *reduced, (attributes, None, hooks), None, None, rebuilding.fill_tensor


def is_parameter_subclass(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter of a class of its own, which torch's pickling would bring back changed.

    A subclass of Parameter would become a plain Parameter. Another subclass of Tensor would be no leaf any
    more, so that its optimizer would never see a gradient.
    """
    kind: Any = type(tensor)
    if kind in tensors.PLAIN_CLASSES:
        return False
    if kind.__reduce_ex__ is torch.nn.Parameter.__reduce_ex__:
        return True
    has_own_rules = any(
        getattr(kind, name, None) is not getattr(torch.Tensor, name, None)
        for name in ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")
    )
    return not has_own_rules and tensor.requires_grad


def plain_values(parameter: torch.Tensor) -> torch.Tensor:
    """Return the values of an instance of a subclass, as a plain tensor that shares its memory."""
    return parameter.detach().as_subclass(torch.Tensor)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a lazy module that has not run. Nearly any question to it raises an error."""
    return is_a(tensor, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))


def reduce_lazy(tensor: torch.Tensor, device: torch.device) -> Any:
    """torch's own pickling forgets the device and the dtype that it is going to have."""
    arguments = (tensor.requires_grad, device, tensor.dtype)
    return type(tensor), arguments, vars(tensor), None, None, rebuilding.fill_dict


def reduce_with_hooks(tensor: torch.Tensor, hooks: dict[str, Any]) -> Any:
    """torch's own pickling is right for a tensor, except that it drops the hooks and a Parameter's class."""
    if is_parameter_subclass(tensor):
        return reduce_to_values(tensor, plain_values(tensor), pickling.attributes_of(tensor), hooks)
    if hooks and type(tensor) in tensors.PLAIN_CLASSES:
        return reduce_to_values(tensor, tensor.detach(), pickling.attributes_of(tensor), hooks)
    return NotImplemented


def reduce_exactly(tensor: Any, stores_gradient: Callable[[torch.Tensor], bool]) -> Any:
    """Pickle a tensor with its device and its gradient. The pickler must treat storages as persistent."""
    if is_lazy(tensor):
        return reduce_lazy(tensor, tensor.device)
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
    if is_parameter_subclass(tensor):
        parts = (type(tensor), plain_values(tensor), requires_grad)
        return with_state(rebuilding.parameter_subclass, parts, pickling.attributes_of(tensor))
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
