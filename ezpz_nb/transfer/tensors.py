"""How torch's objects are packed: on the CPU, whole, and out of their distributed wrappers.

torch is looked up, never imported, unless a tensor is really there.
"""

from __future__ import annotations

import copyreg
import ctypes
import sys
from collections.abc import Callable
from typing import Any

from ezpz_nb.compat import fsdp
from ezpz_nb.compat.abilities import READ_FSDP1, RESET_FSDP1, UNWRAP
from ezpz_nb.compat.kinds import is_dtensor, is_kind
from ezpz_nb.compat.spellings import COMPILED_MODULE, COMPILER_PACKAGE, FSDP_ATTRIBUTES
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.transfer.shards import Flattened, Layouts, is_flat_wrapper, is_partitioned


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


def reduce(value: Any, make_whole: Callable[[Any], Any], layouts: Layouts) -> Any:
    """Act as a pickler's `reducer_override`. `make_whole` gives what is to stand for a sharded tensor."""
    torch = sys.modules["torch"]
    if type(value) is Flattened:
        return torch.nn.Parameter, (make_whole(value), value.share.trained.requires_grad)
    if isinstance(value, torch.Tensor):
        if is_dtensor(shard := layouts.behind(value)) and shard is not value:
            return _same, (shard,)  # FSDP2's gathered copy, which may be rounded or out of date
        return _reduce_tensor(value, make_whole)
    if isinstance(value, torch.nn.Module):
        return _reduce_module(value, layouts)
    return NotImplemented


def _reduce_tensor(tensor: Any, make_whole: Callable[[Any], Any]) -> Any:
    torch = sys.modules["torch"]
    if is_dtensor(tensor) or is_partitioned(tensor):
        plain = make_whole(tensor)
    elif is_kind(tensor, "torch.distributed", "AsyncCollectiveTensor"):
        plain = tensor.wait().detach()
    elif tensor.device.type not in ("cpu", "meta"):
        plain = tensor.detach()
        plain = View(plain) if _is_plain(plain) else plain.cpu()
    elif _is_plain(tensor) and is_small_view(tensor) or "get_full_hp_param" in vars(tensor):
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
    return str(getattr(function, "__module__", "")).startswith(("torch.distributed", "deepspeed"))


def _reduce_module(module: Any, layouts: Layouts) -> Any:
    if is_kind(module, "torch.nn.parallel", "DistributedDataParallel") or is_kind(
        module, "deepspeed", "DeepSpeedEngine"
    ):
        if any(map(is_partitioned, module.parameters())):
            raise UsageError(
                "ZeRO stage 3 is tied into its modules; pull dict(MODEL.named_parameters()) as NAME"
            )
        return _same, (module.module,)
    if is_kind(module, COMPILER_PACKAGE, "OptimizedModule"):
        UNWRAP.require()
        return _same, (getattr(module, COMPILED_MODULE),)
    if is_flat_wrapper(module):
        READ_FSDP1.require()
        RESET_FSDP1.require()
        layouts.add(module)
        return _same, (module.module,)
    kind = type(module)
    if is_kind(module, "torch.distributed", "FSDPModule"):
        UNWRAP.require()
        layouts.add(module)
        kind = kind.__bases__[-1]  # fully_shard swaps in a class made of FSDPModule and the original
    state = {name: value for name, value in vars(module).items() if not name.startswith(FSDP_ATTRIBUTES)}
    flattened = layouts.flattened.get(id(module), {})
    if changed := bool(flattened) or id(module) in layouts.wrapped:
        state = fsdp.unflattened(state, flattened, layouts.flat_parameters)
    for name, hooks in state.items():
        if (
            name.endswith("_hooks")
            and isinstance(hooks, dict)
            and any(map(_is_distributed_hook, hooks.values()))
        ):
            state[name] = type(hooks)(item for item in hooks.items() if not _is_distributed_hook(item[1]))
            changed = True
    if kind is type(module) and not changed:
        return NotImplemented
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]
