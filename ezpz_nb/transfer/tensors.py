"""How torch's objects are packed: on the CPU, whole, and out of their distributed wrappers.

torch is looked up, never imported, unless a tensor is really there.
"""

from __future__ import annotations

import copyreg
import ctypes
import sys
from collections.abc import Callable
from typing import Any

from ezpz_nb.compat.abilities import UNWRAP
from ezpz_nb.compat.spellings import COMPILED_MODULE, COMPILER_PACKAGE, FSDP_ATTRIBUTES
from ezpz_nb.protocol.errors import UsageError


class Sharded(Exception):
    """A value has parts on other ranks, which must join in to gather it."""


class View:
    """A tensor whose memory is chosen once all of a move's tensors are known."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach().resolve_conj().resolve_neg()


def _with_grad(tensor: Any, requires_grad: bool) -> Any:
    return tensor.requires_grad_(requires_grad)


def _same(value: Any) -> Any:
    return value


def _is(value: Any, module: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(module) for kind in type(value).__mro__)


def view_of(storage: Any) -> memoryview:
    # Tensor.numpy() would forbid resizing the storage for good, and FSDP resizes.
    if not storage.nbytes():
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    array.owner = storage  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def new_storage(size: int) -> Any:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def reduce(value: Any, make_whole: Callable[[Any], Any]) -> Any:
    """Act as a pickler's `reducer_override`. `make_whole` gathers a sharded tensor."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value, make_whole)
    if isinstance(value, torch.nn.Module):
        return _reduce_module(value)
    return NotImplemented


def _reduce_tensor(tensor: Any, make_whole: Callable[[Any], Any]) -> Any:
    torch = sys.modules["torch"]
    if _is(tensor, "torch.distributed", "DTensor"):
        plain = make_whole(tensor.detach())
    elif _is(tensor, "torch.distributed", "AsyncCollectiveTensor"):
        plain = tensor.wait().detach()
    elif tensor.device.type not in ("cpu", "meta"):
        plain = tensor.detach()
        plain = View(plain) if _is_plain(plain) else plain.cpu()
    elif _is_plain(tensor) and is_small_view(tensor):
        plain = View(tensor)
    else:
        return NotImplemented
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter, (plain, tensor.requires_grad)
    return _with_grad, (plain, tensor.requires_grad)


def _is_plain(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not special


def is_small_view(tensor: Any) -> bool:
    return tensor.untyped_storage().nbytes() > 2 * tensor.numel() * tensor.element_size() + 4096


def _is_distributed_hook(hook: Any) -> bool:
    function = getattr(hook, "func", getattr(hook, "hook", hook))
    return str(getattr(function, "__module__", "")).startswith("torch.distributed")


def _reduce_module(module: Any) -> Any:
    if _is(module, "torch.nn.parallel", "DistributedDataParallel") or _is(
        module, "deepspeed", "DeepSpeedEngine"
    ):
        if any(hasattr(parameter, "ds_tensor") for parameter in module.parameters()):
            raise UsageError("ZeRO stage 3 holds its parameters in pieces; save a checkpoint instead")
        return _same, (module.module,)
    if _is(module, COMPILER_PACKAGE, "OptimizedModule"):
        UNWRAP.require()
        return _same, (getattr(module, COMPILED_MODULE),)
    if _is(module, "torch.distributed", "FullyShardedDataParallel"):
        raise UsageError("FullyShardedDataParallel hides its parameters; pull its full state_dict() instead")
    kind = type(module)
    if _is(module, "torch.distributed", "FSDPModule"):
        UNWRAP.require()
        kind = kind.__bases__[-1]  # fully_shard swaps in a class made of FSDPModule and the original
    state = {name: value for name, value in vars(module).items() if not name.startswith(FSDP_ATTRIBUTES)}
    hooked = False
    for name, hooks in state.items():
        if (
            name.endswith("_hooks")
            and isinstance(hooks, dict)
            and any(map(_is_distributed_hook, hooks.values()))
        ):
            state[name] = type(hooks)(item for item in hooks.items() if not _is_distributed_hook(item[1]))
            hooked = True
    if kind is type(module) and not hooked:
        return NotImplemented
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]
