"""Tells kinds of tensors apart, and reads their bytes. Importing this module imports torch."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import xxhash

from ezpz_nb.compat.kinds import is_dtensor, is_kind

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_CHUNK_ELEMENTS = 1 << 18  # few enough that a second pass over a chunk finds it in the cache


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided view of one storage."""
    if type(tensor) not in PLAIN_CLASSES or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory behind tensors that still have their shape, and reading one would crash."""
    if type(tensor) not in PLAIN_CLASSES or tensor.layout != torch.strided:
        return True
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def is_awaited(tensor: torch.Tensor) -> bool:
    """Whether it stands for the result of a collective, which its `wait` returns."""
    return is_kind(tensor, "torch.distributed", "AsyncCollectiveTensor")


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, which shares its memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def new_storage(size: int, device: Any = "cpu", pinned: bool = False) -> Any:
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned).untyped_storage()


def as_byte_tensor(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def memory_of(storage: Any) -> memoryview:
    """Return the bytes of a storage on the CPU, without copying them."""
    # Tensor.numpy() would forbid resizing the storage from then on, and FSDP resizes its storages.
    if not storage.nbytes():
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    array.owner = storage  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def view(storage: Any, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    size = storage.nbytes()
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    if storage.nbytes() != size:  # FSDP had freed this memory, and `set_` has allocated it again
        storage.resize_(size)
    return tensor


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the values in order, in flat pieces that are small enough to take next to no memory."""
    if tensor.is_contiguous() or tensor.numel() <= _CHUNK_ELEMENTS:
        flat = tensor.contiguous().view(-1)
        for start in range(0, len(flat), _CHUNK_ELEMENTS):
            yield flat[start : start + _CHUNK_ELEMENTS]
    elif len(tensor) == 1:
        yield from chunks(tensor[0])
    else:
        rows = max(1, _CHUNK_ELEMENTS // tensor[0].numel())
        for start in range(0, len(tensor), rows):
            yield from chunks(tensor[start : start + rows])


def bytes_of(chunk: torch.Tensor) -> memoryview:
    on_host = chunk.cpu()
    start = on_host.storage_offset() * on_host.element_size()
    return memory_of(on_host.untyped_storage())[start : start + len(on_host) * on_host.element_size()]


def digest_values(tensors: Iterable[torch.Tensor]) -> str:
    """Return a digest that is equal for plain tensors whose values are equal bit for bit."""
    summary = xxhash.xxh3_128()
    for tensor in tensors:
        for chunk in chunks(tensor):
            summary.update(bytes_of(chunk))
    return summary.hexdigest()
