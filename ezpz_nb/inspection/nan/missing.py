"""Recognises the operators that only pass on a NaN that stands for a missing value in the data."""

from __future__ import annotations

import math
from typing import Any

import torch

from ezpz_nb.inspection.nan.ranges import Range, floats_among, storage_of

# Each value that these give is one of their inputs' values. Views are not listed, since they are not checked.
_COPYING = """
    clone to_copy copy_from copy_from_and_resize lift_fresh_copy pin_memory reshape_copy cat stack repeat
    repeat_interleave flip roll rot90 tril triu sort topk unique unique2 unique_dim unique_consecutive
    index unsafe_index index_select gather take masked_select upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    constant_pad_nd nested_tensor_from_tensor_list to_padded_tensor
"""
# These may also be given one value to write. If that is a NaN, it is the code's and not the data's.
_WRITING = "copy fill where masked_fill masked_scatter index_put index_put_impl index_copy index_fill scatter"
_MOVES = frozenset(f"{_COPYING} {_WRITING} abs".split())  # `isfinite` calls `abs`
_WRITES = frozenset(_WRITING.split())
_CASTS = ("to_copy", "copy")


def passes_nan_on(operator: str, result: torch.Tensor, named: dict[str, Any]) -> Range | None:
    """Summarise the result if it has NaN, and the operator has only moved those from its inputs.

    A difference of two tensors counts too: `(prediction - label)[known]` has finite gradients.
    """
    name = operator.rstrip("_")
    if name not in _MOVES and name != "sub":
        return None
    if named.get("accumulate") or named.get("reduce"):
        return None
    inputs = floats_among(named.values())
    if any(type(each) is float and math.isnan(each) for each in named.values()):
        return None
    if any(isinstance(each, torch.nn.Parameter) and Range.of(each).nan for each in inputs):
        return None
    if name in _WRITES and any(_is_one_nan(each) for each in inputs):
        return None
    found = Range.of(result)
    has_infinity = found.not_finite > found.nan
    if name == "sub":
        is_residual = len(inputs) == 2 and result.dim() > 0 and not has_infinity
        return found if is_residual and not any(map(_has_infinity, inputs)) else None
    if name in _CASTS and has_infinity and not _has_infinity(inputs[-1]):  # it has overflowed
        return None
    return found if found.nan else None


def _is_one_nan(tensor: torch.Tensor) -> bool:
    is_scalar = tensor.dim() == 0 and storage_of(tensor).nbytes() == tensor.element_size()
    return is_scalar and bool(Range.of(tensor).nan)


def _has_infinity(tensor: torch.Tensor) -> bool:
    found = Range.of(tensor)
    return found.not_finite > found.nan
