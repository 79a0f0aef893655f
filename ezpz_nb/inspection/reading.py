"""Reads a tensor's values a little at a time, so that looking takes next to no memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ezpz_nb.protocol.inspection import joint_norm
from ezpz_nb.state.tensors import PLAIN_CLASSES, bytes_of, chunks, digest_values, has_memory, is_awaited

_DIGEST_LENGTH = 16
_FLOAT4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by the three bits below the sign
_LEAST_SQUARES = 1e-24  # below this sum, float32 may have rounded some of the squares to zero


class Unreadable(Exception):
    pass


def tensors_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """For an operator's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def is_float4(tensor: torch.Tensor) -> bool:
    """Each of its bytes holds two numbers, none of which can be a NaN. torch cannot compute with it."""
    return str(tensor.dtype) == "torch.float4_e2m1fn_x2"


def _float4_magnitudes(chunk: torch.Tensor) -> torch.Tensor:
    pairs = chunk.view(torch.uint8).cpu().long()
    return torch.tensor(_FLOAT4_MAGNITUDES)[torch.cat([pairs, pairs >> 4]) & 7]


def size_of(tensor: torch.Tensor) -> int:
    """The bytes that its values take."""
    if tensor.is_meta or not has_memory(tensor):
        return 0
    if tensor.is_nested:
        return tensor.numel() * tensor.element_size()
    if tensor.layout != torch.strided:
        return sum(map(size_of, _sparse_parts(tensor)))
    # An expanded dimension has a stride of 0, and takes no memory.
    lengths = [length for length, step in zip(tensor.shape, tensor.stride()) if step != 0]
    return math.prod(lengths) * tensor.element_size() if tensor.numel() else 0


def place_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for tensors whose values are in the same memory."""
    is_plain = type(tensor) in PLAIN_CLASSES and tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.data_ptr(), size_of(tensor)) if is_plain else (id(tensor), 0)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    listed = tensor.detach().to_sparse_coo().coalesce()
    return [listed.values(), listed.indices()]


def _nested_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its values, and the shapes of its components."""
    components = tensor.detach().unbind()
    shapes = torch.tensor([each.shape for each in components], dtype=torch.int64, device="cpu")
    if not components:
        return [shapes]
    values = (
        tensor.detach().values() if tensor.is_contiguous() else torch.cat([c.flatten() for c in components])
    )
    return [_values(values)[0], shapes]


def _values(tensor: Any) -> list[torch.Tensor]:
    """Plain tensors, of which the first has the values."""
    if is_awaited(tensor):
        tensor = tensor.wait()
    if tensor.is_meta or not has_memory(tensor):
        raise Unreadable("it has no values here")
    if tensor.is_nested:
        return _nested_parts(tensor)
    if tensor.layout != torch.strided:
        return _sparse_parts(tensor)
    if hasattr(tensor, "__tensor_flatten__") or tensor.is_quantized:
        tensor = tensor.dequantize()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unreadable(f"the values of a {type(tensor).__name__} cannot be read")
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    return [torch.view_as_real(plain) if plain.is_complex() else plain]


def digest(tensor: torch.Tensor) -> str:
    """Return a digest that is equal for tensors that are equal bit for bit."""
    return digest_values(_values(tensor))[:_DIGEST_LENGTH]


def spell(tensor: torch.Tensor) -> str:
    """A small tensor's values, with as many digits as it takes to tell any two apart."""
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_nested:
        raise Unreadable("it has no short form")
    values = _values(tensor)[0].cpu()
    is_float32_or_less = values.is_floating_point() and values.dtype != torch.float64

    def text(each: Any) -> str:
        if type(each) is list:
            return f"[{', '.join(map(text, each))}]"
        return str(np.float32(each) if is_float32_or_less else each)

    return text(values.tolist())


def measure(tensor: torch.Tensor) -> tuple[str, float, int]:
    """Return the digest, the norm, and the number of values that are not finite."""
    summary = xxhash.xxh3_128()
    norms, not_finite = [], 0
    for index, part in enumerate(_values(tensor)):
        for chunk in chunks(part):
            summary.update(bytes_of(chunk))
            if index == 0:  # the other part has a sparse tensor's indices, or a nested one's shapes
                norm, count = _measure_chunk(_float4_magnitudes(chunk) if is_float4(chunk) else chunk)
                norms.append(norm)
                not_finite += count
    return summary.hexdigest()[:_DIGEST_LENGTH], joint_norm(norms), not_finite


def _measure_chunk(chunk: torch.Tensor) -> tuple[float, int]:
    chunk = chunk if chunk.dtype == torch.float64 else chunk.float()
    squares = float(chunk.square().sum())
    if _LEAST_SQUARES < squares < math.inf:
        return math.sqrt(squares), 0
    low, high = map(float, torch.aminmax(chunk))
    if not (math.isfinite(low) and math.isfinite(high)):
        return squares, len(chunk) - int(chunk.isfinite().sum())
    largest = max(-low, high)  # the squares have overflowed, or vanished
    if largest == 0:
        return 0.0, 0
    return largest * float((chunk.cpu().double() / largest).norm()), 0
