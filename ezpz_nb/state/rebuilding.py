"""The functions that pickles call to rebuild objects.

Stored snapshots name them, so their arguments must stay as they are. See `stored_names.py`.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import importlib.util
import inspect
import linecache
import marshal
import operator
import threading
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from ezpz_nb.state.code import forms, nested_code
from ezpz_nb.state.stored_names import module_today, name_today

# Work that has to wait until a whole pickle is loaded, since its objects may refer to each other.
after_loading: list[Callable[[], None]] = []
# Changes to the whole process that the objects of a snapshot need. They wait until the restore is certain.
at_commit: list[Callable[[], None]] = []


# Any object


def same(value: Any) -> Any:
    return value


def new(kind: Any) -> Any:
    return kind.__new__(kind)


def allocate(kind: type) -> Any:
    """Make an instance without running the class's own `__new__`."""
    return object.__new__(kind)


def fill_dict(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def fill_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, each in attributes.items():
        setattr(value, name, each)


def weak_reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)  # the new set dies at once


def lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


# Functions


def function(code: CodeType, scope: Any, name: str, closure: Any) -> FunctionType:
    """`scope` is the function's globals, or the name of the module whose globals they are."""
    if isinstance(scope, str):
        scope = vars(importlib.import_module(module_today(scope)))
    scope.setdefault("__builtins__", builtins)  # Python 3.9 would give the function none
    return FunctionType(forms.tracked(code), scope, name, None, closure)


def fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    """Anything in `state` after its first two items is there for the side effects of loading it."""
    fill_attributes(function, {**state[0], **state[1]})


def undecorated(module: str, name: str) -> Any:
    module, name = name_today(module, name)
    return inspect.unwrap(operator.attrgetter(name)(importlib.import_module(module)))


def cached(function: FunctionType, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


def cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    cell.cell_contents = contents[0]


def code(magic: bytes, compiled: bytes, place: tuple[str, str, int, tuple[str, ...]]) -> CodeType:
    if magic == importlib.util.MAGIC_NUMBER:
        return marshal.loads(compiled)
    # The bytecode of another version of Python would crash this one, so the source is compiled again.
    file, name, line, free_variables = place
    source = "".join(linecache.getlines(file))
    whole = compile(source, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found = [
        each
        for each in nested_code(whole)
        if (each.co_name, each.co_firstlineno, each.co_freevars) == (name, line, free_variables)
    ]
    if len(found) != 1:
        raise ValueError(f"the function {name} was compiled by another version of Python")
    return found[0]


# torch's objects


def tensor(
    storage: Any, dtype: Any, offset: int, shape: Any, stride: Any, is_parameter: bool, requires_grad: bool
) -> Any:
    from ezpz_nb.state.tensors import view

    return tensor_with_values(view(storage, dtype, offset, shape, stride), is_parameter, requires_grad)


def tensor_with_values(values: Any, is_parameter: bool, requires_grad: bool) -> Any:
    import torch

    if is_parameter:
        return torch.nn.Parameter(values, requires_grad)
    return values.requires_grad_(requires_grad)


def parameter_subclass(kind: Any, values: Any, requires_grad: bool) -> Any:
    """The class's own `__new__` is passed by, since it may take any arguments."""
    import torch

    return torch.nn.Parameter.__new__(kind, values, requires_grad)


def tensor_subclass(kind: Any, flattened: tuple[Any, ...], requires_grad: bool) -> Any:
    return kind.__tensor_unflatten__(*flattened).requires_grad_(requires_grad)


def fill_tensor(tensor: Any, state: tuple[dict[str, Any], Any, dict[str, Any]]) -> None:
    attributes, gradient, hooks = state
    vars(tensor).update(attributes)
    if gradient is not None and (gradient.shape, gradient.dtype) != (tensor.shape, tensor.dtype):
        # This is a shard that accumulates the gradient of its whole. torch accepts a gradient only if it
        # matches the data, so the data is swapped for a moment.
        data = tensor.data
        tensor.data = gradient
        tensor.grad = gradient
        tensor.data = data
    elif gradient is not None:
        tensor.grad = gradient
    fill_attributes(tensor, hooks)


def parametrized_class(original: type, tensor_names: list[str]) -> type:
    from ezpz_nb.compat import parametrizations

    return parametrizations.make_class(original, tensor_names)


def scripted_module(archive: bytes) -> Any:
    from ezpz_nb.compat import torchscript

    return torchscript.load(archive)


def fill_scripted_module(module: Any, attributes_by_path: dict[str, dict[str, Any]]) -> None:
    from ezpz_nb.compat import torchscript

    torchscript.fill_module(module, attributes_by_path)


def scripted_function(archive: bytes, signature: str) -> Any:
    from ezpz_nb.compat import torchscript

    return torchscript.make_function(archive, signature)


def torch_operator(name: str) -> Any:
    import torch

    return operator.attrgetter(name)(torch.ops)


def generator(device: Any, state: Any) -> Any:
    import torch

    return torch.Generator(device).set_state(state)


def optimizer(kind: Any) -> Any:
    import torch

    made = new(kind)
    torch.optim.Optimizer.__setstate__(made, {"defaults": {}})  # this makes the class run its step hooks
    return made


def method(optimizer: Any, name: str) -> Any:
    """Look the method up anew, since a class's `step` gets its hooks only with its first instance."""
    return MethodType(getattr(type(optimizer), name), optimizer)
