"""Whether a tensor's values are finite, and between which they lie."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection import reading
from ezpz_nb.views.regions import format_shape
from ezpz_nb.views.text import format_number

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Range(NamedTuple):
    """Of a tensor's values."""

    form: str
    size: int
    low: float  # of those that are finite
    high: float
    nan: int
    above: int  # how many are inf
    below: int
    storage: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Range:
        form, key = (
            f"{str(tensor.dtype)[6:]} {format_shape(tensor.shape)}",
            storage_key(tensor.untyped_storage()),
        )
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        values = values.float() if values.element_size() == 1 else values
        low, high = float(values.min()), float(values.max())
        if math.isfinite(low) and math.isfinite(high):
            return cls(form, values.numel(), low, high, 0, 0, 0, key)
        counts = (int(test(values).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
        ends = (
            values.nan_to_num(math.inf, math.inf, math.inf).min(),
            values.nan_to_num(*[-math.inf] * 3).max(),
        )
        return cls(form, values.numel(), *map(float, ends), *counts, key)  # type: ignore[arg-type, call-arg]

    @property
    def spoilt(self) -> int:
        return self.nan + self.above + self.below

    def kinds(self) -> list[tuple[str, int]]:
        return [each for each in (("NaN", self.nan), ("inf", self.above), ("-inf", self.below)) if each[1]]

    def __str__(self) -> str:
        low, high = format_number(self.low), format_number(self.high)
        finite = [low if low == high else f"from {low} to {high}"] * (self.spoilt < self.size)
        return ", ".join([self.form, *finite, *(f"{count:,} {kind}" for kind, count in self.kinds())])


def has_values(tensor: torch.Tensor) -> bool:
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return type(tensor) in _PLAIN and not special and tensor.numel() > 0 and reading.has_memory(tensor)


def floats_among(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = reading.tensors_among(values)
    return [each for each in tensors if (each.is_floating_point() or each.is_complex()) and has_values(each)]


def is_finite(tensor: torch.Tensor) -> bool:
    """One pass as a rule: a sum is finite only if all its terms are."""
    if tensor.element_size() == 1 or tensor.is_complex():
        return not Range.of(tensor).spoilt
    if tensor.dtype == torch.float16:  # whose sums overflow
        return math.isfinite(tensor.max().item() - tensor.min().item())
    return math.isfinite(tensor.sum().item()) or not Range.of(tensor).spoilt
