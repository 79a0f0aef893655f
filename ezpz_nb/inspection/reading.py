"""Reads a tensor's values a little at a time, so that looking takes next to no memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ezpz_nb.protocol.inspection import joint_norm
from ezpz_nb.transfer.tensors import view_of

_CHUNK = 1 << 18  # elements: the second pass over them finds them in the cache
_LEAST_SQUARES = 1e-24  # below this, float32 may have lost some of them


class Unreadable(Exception):
    pass


def tensors_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """For an operator's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory behind tensors that still have their shape, and reading one would crash."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return True
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def size_of(tensor: torch.Tensor) -> int:
    """The bytes that its values take."""
    if tensor.is_meta or not has_memory(tensor):
        return 0
    if tensor.layout != torch.strided:
        return sum(map(size_of, _sparse_parts(tensor)))
    lengths = (1 if step == 0 else length for length, step in zip(tensor.shape, tensor.stride()))
    return math.prod(lengths) * tensor.element_size() if tensor.numel() else 0


def place_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for tensors whose values are in the same memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (tensor.data_ptr(), size_of(tensor)) if is_plain else (id(tensor), 0)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    listed = tensor.detach().to_sparse_coo().coalesce()
    return [listed.values(), listed.indices()]


def _values(tensor: Any) -> list[torch.Tensor]:
    """Plain tensors, of which the first has the values."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()
    if tensor.is_nested:
        raise Unreadable("the values of a nested tensor cannot be read")
    if tensor.is_meta or not has_memory(tensor):
        raise Unreadable("it has no values here")
    if tensor.layout != torch.strided:
        return _sparse_parts(tensor)
    if hasattr(tensor, "__tensor_flatten__") or tensor.is_quantized:
        tensor = tensor.dequantize()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unreadable(f"the values of a {type(tensor).__name__} cannot be read")
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    return [torch.view_as_real(plain) if plain.is_complex() else plain]


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_contiguous() or tensor.numel() <= _CHUNK:
        flat = tensor.contiguous().view(-1)
        yield from (flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK))
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        rows = max(1, _CHUNK // tensor[0].numel())
        for start in range(0, len(tensor), rows):
            yield from _chunks(tensor[start : start + rows])


def _feed(summary: Any, chunk: torch.Tensor) -> None:
    host = chunk.cpu()
    start = host.storage_offset() * host.element_size()
    summary.update(view_of(host.untyped_storage())[start : start + len(host) * host.element_size()])


def digest(tensor: torch.Tensor) -> str:
    """Equal for tensors that are equal bit for bit."""
    summary = xxhash.xxh3_64()
    for part in _values(tensor):
        for chunk in _chunks(part):
            _feed(summary, chunk)
    return summary.hexdigest()


def spell(tensor: torch.Tensor) -> str:
    """A small tensor's values, with as many digits as it takes to tell any two apart."""
    values = _values(tensor)[0].cpu()
    if tensor.layout != torch.strided or tensor.is_complex():
        raise Unreadable("it has no short form")
    kind = np.float32 if values.is_floating_point() and values.dtype != torch.float64 else None

    def text(each: Any) -> str:
        return f"[{', '.join(map(text, each))}]" if type(each) is list else str(kind(each) if kind else each)

    return text(values.tolist())


def measure(tensor: torch.Tensor) -> tuple[str, float, int]:
    """Return the digest, the norm, and the number of values that are not finite."""
    summary, norms, not_finite = xxhash.xxh3_64(), [], 0
    values, *others = _values(tensor)
    for chunk in _chunks(values):
        _feed(summary, chunk)
        norm, count = _measure_chunk(chunk)
        norms.append(norm)
        not_finite += count
    for chunk in (chunk for part in others for chunk in _chunks(part)):
        _feed(summary, chunk)
    return summary.hexdigest(), joint_norm(norms), not_finite


def _measure_chunk(chunk: torch.Tensor) -> tuple[float, int]:
    chunk = chunk if chunk.dtype == torch.float64 else chunk.float()
    squares = float(chunk.square().sum())
    if _LEAST_SQUARES < squares < math.inf:
        return math.sqrt(squares), 0
    low, high = map(float, torch.aminmax(chunk))
    if not (math.isfinite(low) and math.isfinite(high)):
        return squares, len(chunk) - int(chunk.isfinite().sum())
    largest = max(-low, high)  # the squares have overflowed, or vanished
    return largest and largest * float((chunk.cpu().double() / largest).norm()), 0
