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


class _Form(NamedTuple):
    """What the other ranks need to know of a value."""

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

    name = str(getattr(op, "name", op)).lower()
    name = _OTHER_NAMES.get(name, name)
    if name not in _REDUCTIONS:
        raise UsageError(f"Unknown reduction {op!r}: choose sum, mean, min, max or prod.")
    if isinstance(value, Mapping):
        return _rebuild(value, _reduce_together(dict(_leaves(value)), name, group))
    tensor, form = _read(value)
    if not isinstance(value, (torch.Tensor, numpy.ndarray)):  # one rank may hold 0 where others hold floats
        return _reduce_together({(): value}, name, group)[()]
    size = len(members("all_reduce", group))
    tensor = _combine(tensor.clone(memory_format=torch.contiguous_format), name, group, size)
    return _as_kind(tensor, form.kind, size if name == "mean" else None)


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
    """The same text on every rank, such as `value['val']['loss']`."""
    import numpy

    return "value" + "".join(f"[{key.item() if isinstance(key, numpy.generic) else key!r}]" for key in path)


def _read(value: Any, label: str = "value") -> tuple[torch.Tensor, _Form]:
    import numpy
    import torch

    where = "" if label == "value" else f" in {label}"
    if is_dtensor(value):
        raise UsageError(f"all_reduce takes no DTensor{where}: pass its to_local() or full_tensor().")
    if isinstance(value, torch.Tensor):
        tensor, kind = value.detach(), "tensor"
    else:
        try:
            tensor = torch.from_numpy(numpy.array(value, order="C"))
        except (TypeError, ValueError, RuntimeError):
            hint = " A value that may be missing goes in a dict." if value is None else ""
            raise UsageError(
                "all_reduce takes a number, a list of numbers, an array, a tensor or a dict of them, "
                f"not {value!r:.60}{where}.{hint}"
            ) from None
        kind = (
            "array" if isinstance(value, numpy.ndarray) else "tuple" if isinstance(value, tuple) else "plain"
        )
        if kind != "array" and not tensor.is_complex():
            tensor = tensor.double() if tensor.is_floating_point() else tensor.long()
    tensor = tensor.long() if tensor.dtype == torch.bool else tensor
    return tensor, _Form(kind, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _reduce_together(leaves: Mapping[tuple[Any, ...], Any], name: str, group: Any) -> dict[Any, Any]:
    """One collective to agree on what there is, and then one for each dtype."""
    import torch

    ranks = members("all_reduce", group)
    paths = {_label(path): path for path in leaves}
    tensors, own = {}, dict.fromkeys(sorted(paths))
    problem = "" if len(paths) == len(leaves) else "all_reduce cannot tell two keys apart: use strings."
    try:
        for label, path in paths.items():
            if leaves[path] is not None:
                tensors[label], own[label] = _read(leaves[path], label)
    except UsageError as error:  # the peers are already waiting, and must hear of it
        problem = str(error)
    present = _agree(problem, own, ranks, group)

    results = dict.fromkeys(leaves)
    by_dtype: dict[Any, list[str]] = {}
    for label, (forms, _) in present.items():
        dtype = functools.reduce(torch.promote_types, (getattr(torch, form.dtype) for form in forms))
        by_dtype.setdefault(dtype, []).append(label)
    device = wire_device(group) if len(ranks) > 1 else torch.device("cpu")
    for dtype, labels in by_dtype.items():
        parts = [
            tensors[label].to(device, dtype)
            if label in tensors
            else torch.full(present[label][0][0].shape, _neutral(name, dtype), dtype=dtype, device=device)
            for label in labels
        ]
        flat = _combine(torch.cat([part.reshape(-1) for part in parts]), name, group, len(ranks))
        for label, part, piece in zip(labels, parts, flat.split([part.numel() for part in parts])):
            forms, count = present[label]
            piece = piece.reshape(part.shape).to(tensors.get(label, part).device, copy=True)
            kind = (own[label] or forms[0]).kind
            results[paths[label]] = _as_kind(piece, kind, count if name == "mean" else None)
    return results


def _agree(
    problem: str, own: dict[str, Any], ranks: list[int], group: Any
) -> dict[str, tuple[list[_Form], int]]:
    """For each value that some rank has, its forms and how many ranks have it. All ranks raise, or none."""
    import torch

    # Unequal sizes would make gloo abort the process, and equal ones would add up unrelated values.
    digest = int.from_bytes(hashlib.sha256(ascii((problem, own)).encode()).digest()[:7], "big")
    high, low = _combine(torch.tensor([digest, -digest], device="cpu"), "max", group, len(ranks)).tolist()
    if high == -low:
        if problem:
            raise UsageError(problem)
        return {label: ([form], len(ranks)) for label, form in own.items() if form}
    reports = dict(zip(ranks, gather_objects((problem, own), group)))
    for rank, (problem, _) in reports.items():
        if problem:
            raise UsageError(f"On rank {rank}, {problem}")
    present = {}
    for label in sorted({label for _, forms in reports.values() for label in forms}):
        if lacking := [rank for rank, (_, forms) in reports.items() if label not in forms]:
            raise UsageError(
                f"all_reduce needs the same keys on every rank, and rank(s) {format_ranks(lacking)} have no "
                f"{label}: give a missing value as None, or use all_gather."
            )
        given = {rank: forms[label] for rank, (_, forms) in reports.items() if forms[label]}
        shapes = {form.shape: rank for rank, form in given.items()}
        if len(shapes) > 1:
            found = ", ".join(f"{shape} on rank {rank}" for shape, rank in shapes.items())
            raise UsageError(
                f"all_reduce needs one shape, and {label} has {found}: pad it, or use all_gather."
            )
        if given:
            present[label] = list(given.values()), len(given)
    return present


def _neutral(name: str, dtype: torch.dtype) -> float:
    """What a rank with no value sends, so that it changes nothing."""
    import torch

    if name not in ("min", "max"):
        return int(name == "prod")
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf if name == "min" else -math.inf
    return torch.iinfo(dtype).max if name == "min" else torch.iinfo(dtype).min


def _combine(tensor: torch.Tensor, name: str, group: Any, size: int) -> torch.Tensor:
    """It may overwrite `tensor`."""
    import torch.distributed as dist

    if size == 1:
        return tensor
    sent = tensor.to(wire_device(group))
    dist.all_reduce(sent, getattr(dist.ReduceOp, _REDUCTIONS[name]), group)
    return sent.to(tensor.device)


def _as_kind(tensor: torch.Tensor, kind: str, divisor: int | None) -> Any:
    if divisor is not None:
        exact = kind in ("plain", "tuple") and not tensor.is_complex()
        tensor = (tensor.cpu().double() if exact else tensor) / divisor
    if kind in ("tensor", "array"):
        return tensor if kind == "tensor" else tensor.cpu().numpy()
    return tuple(tensor.tolist()) if kind == "tuple" else tensor.tolist()
