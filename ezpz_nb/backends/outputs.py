"""The outputs of `predict`: checking those of a batch, sending them to all ranks, and joining them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
import torch.distributed as dist

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import placement, wire
from ezpz_nb.dist.gathering import all_gather
from ezpz_nb.protocol.errors import UsageError

_MESSAGE_BYTES = 64 * 2**20  # at most so much passes through an accelerator's memory at once


class _NotPerSample(UsageError):
    pass


def read(output: Any, count: int, drops_others: bool, where: str = "The output") -> Any:
    """Return a batch's output on the CPU, as dicts and tuples of sequences with `count` entries.

    With `drops_others`, a dict loses what has no entry for each sample, such as a mean loss or a cache.
    """
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        return _read_fields(output, count, drops_others, where)
    if isinstance(output, tuple) and not all(isinstance(item, str) for item in output):
        items = [read(item, count, drops_others, f"{where}[{index}]") for index, item in enumerate(output)]
        return type(output)(*items) if hasattr(output, "_fields") else tuple(items)
    if output is None:
        return None
    is_array = isinstance(output, (torch.Tensor, numpy.ndarray))
    if is_array and output.shape[:1] == (count,):
        return _copy(output)
    if isinstance(output, (list, tuple)) and len(output) == count:
        return _map_tensors(list(output), _copy)
    found = f"has the shape {tuple(output.shape)}" if is_array else f"is a {type(output).__name__}"
    found += f" of {len(output)}" if isinstance(output, (list, tuple)) else ""
    raise _NotPerSample(
        f"{where} {found}, for a batch of {count}. predict needs one entry for each sample: return a tensor, "
        "array or list of that length, or a dict or tuple of those. For a loss, use reduction='none'."
    )


def _read_fields(output: Mapping[Any, Any], count: int, drops_others: bool, where: str) -> dict[Any, Any]:
    fields, problems = {}, []
    for key, value in output.items():
        try:
            fields[key] = read(value, count, drops_others, f"{where}[{key!r}]")
        except _NotPerSample as problem:
            problems.append(problem)
    if problems and not (drops_others and fields):
        raise problems[0]
    return fields


def _copy(values: Any) -> Any:
    """The function may use the same memory again for its next output."""
    if isinstance(values, numpy.ndarray):
        return values.copy()
    whole = values.full_tensor() if is_dtensor(values) else values
    return whole.detach().to("cpu", copy=True)


def _map_tensors(value: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: _map_tensors(item, change, kind) for key, item in value.items()}
    if type(value) is list or isinstance(value, tuple):
        items = [_map_tensors(item, change, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands for a tensor among the bytes that a rank sends."""

    offset: int
    size: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def view(self, data: torch.Tensor) -> torch.Tensor:
        return data[self.offset : self.offset + self.size].view(self.dtype).view(self.shape)


def exchange(results: list[Any]) -> list[list[Any]]:
    """Collective: return each rank's results. Their tensors are sent as bytes, which a pickle would copy."""
    if placement.world_size() == 1:
        return [results]
    placed: list[tuple[_Place, torch.Tensor]] = []
    total = 0

    def place(tensor: torch.Tensor) -> Any:
        nonlocal total
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return tensor
        size = tensor.numel() * tensor.element_size()
        placed.append((_Place(total, size, tuple(tensor.shape), tensor.dtype), tensor))
        total += math.ceil(size / 16) * 16  # so that a view of any dtype is aligned
        return placed[-1][0]

    outline = _map_tensors(results, place)
    by_rank = []
    for sender, (sent, size) in enumerate(all_gather((outline, total))):
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        is_own = sender == dist.get_rank()
        for each, tensor in placed if is_own else ():
            each.view(data).copy_(tensor)
        _broadcast(data, sender)
        by_rank.append(results if is_own else _views(sent, data))
    return by_rank


def _views(outline: Any, data: torch.Tensor) -> Any:
    return _map_tensors(outline, lambda place: place.view(data), _Place)


def _broadcast(data: torch.Tensor, sender: int) -> None:
    for start in range(0, len(data), _MESSAGE_BYTES):
        piece = data[start : start + _MESSAGE_BYTES]
        message = piece.to(wire.wire_device())
        dist.broadcast(message, sender)
        if message is not piece:
            piece.copy_(message)


def join(batches: list[Any], pad_value: float | None, where: str = "The output") -> Any:
    """Join what `read` has returned for each batch."""
    forms = {_form(batch): None for batch in batches}
    if len(forms) > 1:
        one, other, *_ = forms
        raise UsageError(f"{where} is {one} for one batch and {other} for another: make them alike.")
    first = batches[0]
    if isinstance(first, dict):
        return {key: join([each[key] for each in batches], pad_value, f"{where}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        columns = enumerate(zip(*batches))
        items = [join(list(column), pad_value, f"{where}[{index}]") for index, column in columns]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    if first is None:
        return None
    if not isinstance(first, list):
        if pad_value is not None and len({batch.ndim for batch in batches}) == 1:
            shape = [max(sizes) for sizes in zip(*(batch.shape[1:] for batch in batches))]
            batches = [_pad(batch, shape, pad_value) for batch in batches]
        if len({batch.shape[1:] for batch in batches}) == 1:
            return torch.cat(batches) if isinstance(first, torch.Tensor) else numpy.concatenate(batches)
    # Each gets memory of its own, or else saving one sample would save the bytes of them all.
    return _map_tensors([sample for batch in batches for sample in batch], torch.clone)


def _form(batch: Any) -> str:
    if isinstance(batch, dict):
        return f"a dict with the keys {sorted(map(str, batch))}"
    if isinstance(batch, tuple):
        return f"a tuple of {len(batch)}"
    return "None" if batch is None else f"a {type(batch).__name__}"


def _pad(batch: Any, shape: list[int], value: float) -> Any:
    whole = (len(batch), *shape)
    if batch.shape == whole:
        return batch
    is_tensor = isinstance(batch, torch.Tensor)
    padded = batch.new_full(whole, value) if is_tensor else numpy.full(whole, value, batch.dtype)
    padded[tuple(map(slice, batch.shape))] = batch
    return padded
