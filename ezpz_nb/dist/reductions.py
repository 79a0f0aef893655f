"""`all_reduce`: numbers, tensors and dicts of them, combined over the ranks."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist.wire import gather_objects, members, wire_device
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import format_ranks

if TYPE_CHECKING:
    import torch

_REDUCTIONS = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX", "prod": "PRODUCT"}
_OTHER_NAMES = {"avg": "mean", "product": "prod"}


class _ValueSpec(NamedTuple):
    """The kind, dtype and shape of a value, which the ranks compare before they reduce it."""

    kind: str  # tensor, array, tuple, or plain for a number or a list
    dtype: str
    shape: tuple[int, ...]


def all_reduce(value: Any, op: Any = "sum", group: Any = None) -> Any:
    """Combine a number, list, array, tensor or dict over the ranks, and return a new one of the same kind.

    `op` is `sum`, `mean`, `min`, `max` or `prod`. Dicts may nest, and need the same keys on every rank, in
    any order. A None in one is a missing value: the result is over the ranks that have a value.
    """
    import numpy
    import torch

    op_name = str(getattr(op, "name", op)).lower()
    op_name = _OTHER_NAMES.get(op_name, op_name)
    if op_name not in _REDUCTIONS:
        raise UsageError(f"Unknown reduction {op!r}: choose sum, mean, min, max or prod.")
    if isinstance(value, Mapping):
        return _rebuild(value, _reduce_leaves(dict(_leaves(value)), op_name, group))
    tensor, spec = _to_tensor(value)
    if not isinstance(value, (torch.Tensor, numpy.ndarray)):
        # The ranks must first agree on a dtype, since one may hold the integer 0 where others hold floats.
        return _reduce_leaves({(): value}, op_name, group)[()]
    size = len(members("all_reduce", group))
    tensor = _reduce_tensor(tensor.clone(memory_format=torch.contiguous_format), op_name, group, size)
    return _as_kind(tensor, spec.kind, size if op_name == "mean" else None)


def _leaves(value: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, item in value.items():
        if isinstance(item, Mapping):
            yield from _leaves(item, (*path, key))
        else:
            yield (*path, key), item


def _rebuild(value: Any, results: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: _rebuild(item, results, (*path, key)) for key, item in value.items()}
    return results[path]


def _label(path: tuple[Any, ...]) -> str:
    """Name a leaf by text that is the same on every rank, such as `value['val']['loss']`."""
    import numpy

    keys = [key.item() if isinstance(key, numpy.generic) else key for key in path]
    return "value" + "".join(f"[{key!r}]" for key in keys)


def _to_tensor(value: Any, label: str = "value") -> tuple[torch.Tensor, _ValueSpec]:
    import numpy
    import torch

    where = "" if label == "value" else f" in {label}"
    if is_dtensor(value):
        raise UsageError(f"all_reduce takes no DTensor{where}: pass its to_local() or full_tensor().")
    if isinstance(value, torch.Tensor):
        tensor = value.detach()
        kind = "tensor"
    else:
        try:
            tensor = torch.from_numpy(numpy.array(value, order="C"))
        except (TypeError, ValueError, RuntimeError):
            hint = " A value that may be missing goes in a dict." if value is None else ""
            raise UsageError(
                "all_reduce takes a number, a list of numbers, an array, a tensor or a dict of them, "
                f"not {value!r:.60}{where}.{hint}"
            ) from None
        if isinstance(value, numpy.ndarray):
            kind = "array"
        elif isinstance(value, tuple):
            kind = "tuple"
        else:
            kind = "plain"
        if kind != "array" and not tensor.is_complex():
            tensor = tensor.double() if tensor.is_floating_point() else tensor.long()
    tensor = tensor.long() if tensor.dtype == torch.bool else tensor
    return tensor, _ValueSpec(kind, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _reduce_leaves(leaves: Mapping[tuple[Any, ...], Any], op_name: str, group: Any) -> dict[Any, Any]:
    """Reduce many values with one collective that compares their specs, and then one for each dtype."""
    import torch

    ranks = members("all_reduce", group)
    paths = {_label(path): path for path in leaves}
    tensors = {}
    own = dict.fromkeys(sorted(paths))  # this rank's spec for each label, or None for a missing value
    problem = "" if len(paths) == len(leaves) else "all_reduce cannot tell two keys apart: use strings."
    try:
        for label, path in paths.items():
            if leaves[path] is not None:
                tensors[label], own[label] = _to_tensor(leaves[path], label)
    except UsageError as error:  # the other ranks are waiting, so they must get the error too
        problem = str(error)
    present = _compare_across_ranks(problem, own, ranks, group)

    results = dict.fromkeys(leaves)
    by_dtype: dict[Any, list[str]] = {}
    for label, (specs, _) in present.items():
        dtype = functools.reduce(torch.promote_types, (getattr(torch, spec.dtype) for spec in specs))
        by_dtype.setdefault(dtype, []).append(label)
    device = wire_device(group) if len(ranks) > 1 else torch.device("cpu")
    for dtype, labels in by_dtype.items():
        parts = []
        for label in labels:
            if label in tensors:
                parts.append(tensors[label].to(device, dtype))
            else:
                specs, _ = present[label]
                filler = _identity_element(op_name, dtype)
                parts.append(torch.full(specs[0].shape, filler, dtype=dtype, device=device))
        flat = _reduce_tensor(torch.cat([part.reshape(-1) for part in parts]), op_name, group, len(ranks))
        for label, part, piece in zip(labels, parts, flat.split([part.numel() for part in parts])):
            specs, count = present[label]
            piece = piece.reshape(part.shape).to(tensors.get(label, part).device, copy=True)
            kind = (own[label] or specs[0]).kind
            results[paths[label]] = _as_kind(piece, kind, count if op_name == "mean" else None)
    return results


def _compare_across_ranks(
    problem: str, own: dict[str, Any], ranks: list[int], group: Any
) -> dict[str, tuple[list[_ValueSpec], int]]:
    """Collective: for each value that any rank has, return its specs and how many ranks have it.

    If any rank has a `problem`, or the keys or shapes differ, every rank raises UsageError.
    """
    import torch

    # Without this check, unequal sizes would make gloo abort, and equal ones would add up unrelated values.
    digest = int.from_bytes(hashlib.sha256(ascii((problem, own)).encode()).digest()[:7], "big")
    # A single max over (digest, -digest) gives both the largest and the smallest digest.
    both_signs = torch.tensor([digest, -digest], device="cpu")
    largest, negated_smallest = _reduce_tensor(both_signs, "max", group, len(ranks)).tolist()
    if largest == -negated_smallest:
        if problem:
            raise UsageError(problem)
        return {label: ([spec], len(ranks)) for label, spec in own.items() if spec}
    reports = dict(zip(ranks, gather_objects((problem, own), group)))
    for rank, (problem, _) in reports.items():
        if problem:
            raise UsageError(f"On rank {rank}, {problem}")
    present = {}
    for label in sorted({label for _, specs in reports.values() for label in specs}):
        if lacking := [rank for rank, (_, specs) in reports.items() if label not in specs]:
            raise UsageError(
                f"all_reduce needs the same keys on every rank, and rank(s) {format_ranks(lacking)} have no "
                f"{label}: give a missing value as None, or use all_gather."
            )
        given = {rank: specs[label] for rank, (_, specs) in reports.items() if specs[label]}
        shapes = {spec.shape: rank for rank, spec in given.items()}
        if len(shapes) > 1:
            found = ", ".join(f"{shape} on rank {rank}" for shape, rank in shapes.items())
            raise UsageError(
                f"all_reduce needs one shape, and {label} has {found}: pad it, or use all_gather."
            )
        if given:
            present[label] = list(given.values()), len(given)
    return present


def _identity_element(op_name: str, dtype: torch.dtype) -> float:
    """What a rank with no value sends, so that it changes nothing."""
    import torch

    if op_name not in ("min", "max"):
        return 1 if op_name == "prod" else 0
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf if op_name == "min" else -math.inf
    return torch.iinfo(dtype).max if op_name == "min" else torch.iinfo(dtype).min


def _reduce_tensor(tensor: torch.Tensor, op_name: str, group: Any, size: int) -> torch.Tensor:
    """All-reduce a tensor, and return the result on the tensor's device. `tensor` may be overwritten."""
    import torch.distributed as dist

    if size == 1:
        return tensor
    sent = tensor.to(wire_device(group))
    dist.all_reduce(sent, getattr(dist.ReduceOp, _REDUCTIONS[op_name]), group)
    return sent.to(tensor.device)


def _as_kind(tensor: torch.Tensor, kind: str, divisor: int | None) -> Any:
    if divisor is not None:
        if kind in ("plain", "tuple") and not tensor.is_complex():
            tensor = tensor.cpu().double()  # Python's numbers are divided in double precision
        tensor = tensor / divisor
    if kind == "tensor":
        return tensor
    if kind == "array":
        return tensor.cpu().numpy()
    return tuple(tensor.tolist()) if kind == "tuple" else tensor.tolist()
