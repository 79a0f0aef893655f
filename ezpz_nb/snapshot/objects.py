"""How to pickle what plain pickling would refuse, or would bring back changed."""

from __future__ import annotations

import mmap
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ezpz_nb.compat import compiling, pickling
from ezpz_nb.dist import placement, world
from ezpz_nb.dist.devices import own_device
from ezpz_nb.recovery.tensors import is_instance
from ezpz_nb.snapshot import deepspeed_private

_LOCKS: dict[type, Callable[[], Any]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}


def reduce(value: Any, keeps_gradient: Callable[[torch.Tensor], bool]) -> Any:
    """Act as a pickler's `reducer_override`."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return _reduce_tensor(value, keeps_gradient)
    if kind is torch.device:
        return (own_device, ()) if value.type not in ("cpu", "meta") else NotImplemented
    if kind is torch.Generator:
        return _generator, (value.device, value.get_state())
    if kind is weakref.ref:
        return _weak_reference, (value(),)
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet):
        return kind, (list(value if kind is weakref.WeakSet else value.items()),)
    if kind in _LOCKS:
        return _lock, (_LOCKS[kind] is threading.RLock,)
    if issubclass(kind, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
        # Its own __getstate__ drops its hooks, a subclass's attributes, and what a scheduler has put there.
        return _optimizer, (kind,), vars(value), None, None, _fill
    if kind is types.MethodType and isinstance(value.__self__, torch.optim.Optimizer):
        own = getattr(type(value.__self__), getattr(value, "__name__", ""), None) is value.__func__
        return (_method, (value.__self__, value.__name__)) if own else NotImplemented
    if issubclass(kind, DataLoader):
        return pickling.reduce_loader(value)
    if any(base.__name__ == "GradScaler" and base.__module__.startswith("torch.") for base in kind.__mro__):
        state: Any = {
            name: defaultdict(v.default_factory) if type(v) is defaultdict else v
            for name, v in vars(value).items()
        }
        return _new, (kind,), state, None, None, _fill  # without its half-done iteration
    if is_instance(value, "ezpz_nb.backends.base", "Backend"):
        return _new, (kind,), vars(value), None, None, _fill_backend
    if is_instance(value, "ezpz_nb.history.run", "History"):
        from ezpz_nb.history import resuming

        return resuming.reduce(value)
    if is_instance(value, "numpy", "memmap") and isinstance(value.base, mmap.mmap) and value.mode != "c":
        order = "C" if value.flags.c_contiguous else "F"
        return kind, (
            value.filename,
            value.dtype,
            value.mode.replace("w", "r"),
            value.offset,
            value.shape,
            order,
        )
    reduced = pickling.reduce_distributed(value)
    if reduced is NotImplemented:
        reduced = deepspeed_private.reduce(value)
    if reduced is NotImplemented and issubclass(kind, torch.nn.Module):
        return compiling.reduce(value)
    return reduced


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is no more than a view of one storage."""
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not special
    )


def _reduce_tensor(tensor: Any, keeps_gradient: Callable[[torch.Tensor], bool]) -> Any:
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return _same, (tensor.wait(),)
    # The graph behind a result is not kept. Without requires_grad, backward says so and does not just pass.
    try:
        leaf = tensor.is_leaf
    except RuntimeError:  # a view whose base has changed since, as FullyShardedDataParallel leaves them
        leaf = False
    gradient = tensor.grad if leaf and keeps_gradient(tensor) else None
    extras = (gradient, pickling.hooks_of(tensor) if leaf else {})
    # torch itself cannot pickle a DTensor that has an offset.
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        names, context = tensor.__tensor_flatten__()
        pieces = ({name: getattr(tensor, name) for name in names}, context, tensor.shape, tensor.stride())
        arguments: tuple[Any, ...] = (type(tensor), pieces, leaf and tensor.requires_grad)
        return _wrapper, arguments, (vars(tensor), *extras), None, None, _fill_tensor
    if not is_plain(tensor):
        reduced = (tensor if leaf else tensor.detach()).__reduce_ex__(5)
        return (*reduced[:2], ({}, *extras), None, None, _fill_tensor) if len(reduced) == 2 else reduced
    layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    arguments = (
        tensor.untyped_storage(),
        *layout,
        type(tensor) is torch.nn.Parameter,
        leaf and tensor.requires_grad,
    )
    return _tensor, arguments, (pickling.attributes_of(tensor), *extras), None, None, _fill_tensor


def view(storage: Any, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    size = storage.nbytes()
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    if storage.nbytes() != size:  # FSDP keeps tensors whose memory it has freed
        storage.resize_(size)
    return tensor


def _tensor(
    storage: Any, dtype: Any, offset: int, shape: Any, stride: Any, parameter: bool, trains: bool
) -> Any:
    tensor = view(storage, dtype, offset, shape, stride)
    return torch.nn.Parameter(tensor, trains) if parameter else tensor.requires_grad_(trains)


def _wrapper(kind: Any, pieces: tuple[Any, ...], trains: bool) -> Any:
    return kind.__tensor_unflatten__(*pieces).requires_grad_(trains)


def _fill_tensor(tensor: torch.Tensor, state: tuple[dict[str, Any], Any, Any]) -> None:
    attributes, gradient, hooks = state
    vars(tensor).update(attributes)
    if gradient is not None and (gradient.shape, gradient.dtype) != (tensor.shape, tensor.dtype):
        data, tensor.data = tensor.data, gradient  # a shard that accumulates the gradient of its whole
        tensor.grad, tensor.data = gradient, data
    elif gradient is not None:
        tensor.grad = gradient
    for name, each in hooks.items():
        setattr(tensor, name, each)


def _same(value: Any) -> Any:
    return value


def _generator(device: torch.device, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _weak_reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def _lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _new(kind: Any) -> Any:
    return kind.__new__(kind)


def _optimizer(kind: Any) -> Any:
    optimizer = _new(kind)
    torch.optim.Optimizer.__setstate__(optimizer, {"defaults": {}})  # it makes the class run step hooks
    return optimizer


def _method(optimizer: Any, name: str) -> Any:
    """A class's `step` gets its hooks only with its first instance."""
    return types.MethodType(getattr(type(optimizer), name), optimizer)


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _fill_backend(backend: Any, state: dict[str, Any]) -> None:
    vars(backend).update(state, rank=placement.current().rank if backend.distributed else 0)
    world.watch_faults(backend)
