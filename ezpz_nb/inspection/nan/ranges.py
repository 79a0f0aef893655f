"""Checks whether a tensor's values are finite, and summarises them for an error message."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ezpz_nb.compat.saved_tensors import plain_parts
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection import reading
from ezpz_nb.state.tensors import has_memory
from ezpz_nb.views.regions import format_shape
from ezpz_nb.views.text import format_number

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Range(NamedTuple):
    """A summary of a tensor's values."""

    description: str  # its dtype and shape
    size: int
    low: float  # the lowest finite value
    high: float  # the highest finite value
    nan: int  # this and the next two are counts
    posinf: int
    neginf: int
    storage: int  # the key of its storage

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Range:
        dtype = str(tensor.dtype).removeprefix("torch.")
        description = f"{dtype} {'nested' if tensor.is_nested else format_shape(tensor.shape)}"
        tensor = _dense(tensor)
        key = storage_key(tensor.untyped_storage())
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        values = values.float() if values.element_size() == 1 else values  # float8 has no min()
        low, high = float(values.min()), float(values.max())
        if math.isfinite(low) and math.isfinite(high):
            return cls(description, values.numel(), low, high, 0, 0, 0, key)
        return cls(
            description,
            size=values.numel(),
            nan=int(values.isnan().sum()),
            posinf=int(values.isposinf().sum()),
            neginf=int(values.isneginf().sum()),
            low=float(values.nan_to_num(math.inf, math.inf, math.inf).min()),
            high=float(values.nan_to_num(-math.inf, -math.inf, -math.inf).max()),
            storage=key,
        )

    @property
    def not_finite(self) -> int:
        return self.nan + self.posinf + self.neginf

    def kinds(self) -> list[tuple[str, int]]:
        """Return the kinds of value that are not finite and that occur, each with its count."""
        counts = {"NaN": self.nan, "inf": self.posinf, "-inf": self.neginf}
        return [(kind, count) for kind, count in counts.items() if count]

    def __str__(self) -> str:
        parts = [self.description]
        if self.not_finite < self.size:
            low, high = format_number(self.low), format_number(self.high)
            parts.append(low if low == high else f"from {low} to {high}")
        parts += [f"{count:,} {kind}" for kind, count in self.kinds()]
        return ", ".join(parts)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a nested tensor as a plain one, and any other tensor as it is."""
    if not tensor.is_nested:
        return tensor
    with torch.no_grad():
        return tensor.values() if tensor.layout == torch.strided else plain_parts(tensor)[0]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return _dense(tensor).untyped_storage()


def has_values(tensor: torch.Tensor) -> bool:
    if tensor.is_nested:  # if it is not contiguous, its memory has gaps that may hold anything
        return tensor.is_contiguous() and has_values(_dense(tensor))
    special = tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided
    special = special or reading.is_float4(tensor)
    return type(tensor) in _PLAIN_TYPES and not special and tensor.numel() > 0 and has_memory(tensor)


def floats_among(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = reading.tensors_among(values)
    return [each for each in tensors if (each.is_floating_point() or each.is_complex()) and has_values(each)]


def is_finite(tensor: torch.Tensor) -> bool:
    """This usually takes one pass over the values, because a sum is finite only if all its terms are."""
    tensor = _dense(tensor)
    if tensor.element_size() == 1 or tensor.is_complex():
        return not Range.of(tensor).not_finite
    if tensor.dtype == torch.float16:  # its sum would often overflow
        return math.isfinite(tensor.max().item() - tensor.min().item())
    return math.isfinite(tensor.sum().item()) or not Range.of(tensor).not_finite
