"""Compares and copies nested state, such as an optimizer's, between ranks.

Small tensors are handled in batches, so the time follows the bytes and not the number of layers.
"""

from __future__ import annotations

import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from ezpz_nb.dist.wire import sign, verified, wire_device
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.recovery.tensors import local

_BATCH_BYTES = 32 << 20
_ROW = 1021  # a prime, so that a layer's rows do not line up with it
_SAMPLE = 256


class NotCopied(EzpzError):
    """A state could not be read, pickled or loaded. The ranks are still in step with each other."""


class _Slot(NamedTuple):
    """Stands for a tensor in a state that is sent ahead of its tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool


def _is_function(value: Any) -> bool:
    return callable(value) and inspect.isroutine(value)


def _map_leaves(state: Any, change: Callable[[Any, tuple], Any], path: tuple = ()) -> Any:
    """Rebuild containers, leaving out functions: a bound method would drag its object along."""
    if isinstance(state, dict):
        kept = {key: value for key, value in state.items() if not _is_function(value)}
        rebuilt = state.copy()
        rebuilt.clear()
        for key, value in kept.items():
            rebuilt[key] = _map_leaves(value, change, (*path, key))
        if hasattr(state, "__dict__") and hasattr(rebuilt, "__dict__"):
            vars(rebuilt).update(vars(state))  # a module's state has its versions there
        return rebuilt
    if type(state) in (list, tuple):
        return type(state)(_map_leaves(value, change, (*path, index)) for index, value in enumerate(state))
    return change(state, path)


def _leaves(state: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Yield each value with its path, in an order that does not depend on how a dict was filled."""
    if isinstance(state, torch.Tensor):
        yield path, state
    elif isinstance(state, Mapping):
        for key in sorted(state, key=repr):
            yield from _leaves(state[key], (*path, key))
    elif type(state) in (list, tuple):
        for index, value in enumerate(state):
            yield from _leaves(value, (*path, index))
    elif not _is_function(state):
        yield path, state


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield lists of flat views of contiguous tensors, each of one type and of bounded size."""
    kinds: dict[tuple[torch.dtype, bool], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor.view(-1))
    for alike in kinds.values():
        limit, size = _BATCH_BYTES // alike[0].element_size(), 0
        batch: list[torch.Tensor] = []
        for piece in (piece for flat in alike for piece in _split(flat, limit)):
            if size + piece.numel() > limit:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += piece.numel()
        yield batch


def _split(flat: torch.Tensor, limit: int) -> Sequence[torch.Tensor]:
    return flat.split(limit) if flat.numel() > limit else [flat]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    plain = local(tensor)
    return (plain if plain.layout == torch.strided else plain.to_dense()).contiguous()


def _joined(batch: list[torch.Tensor]) -> torch.Tensor:
    """Return a batch's bytes."""
    return torch.cat([piece.to(batch[0].device) for piece in batch]).view(torch.uint8)


def _checksum(data: torch.Tensor) -> bytes:
    # Summed where the data lies. Sums both ways also notice values that have changed places.
    grid = torch.nn.functional.pad(data, (0, -data.numel() % (4 * _ROW))).view(torch.int32).view(-1, _ROW)
    sums = torch.cat([grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32)])
    return repr(sums.tolist()).encode()


def _spelled(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        return repr((tuple(value.shape), value.dtype)).encode()
    if isinstance(value, (set, frozenset)):  # their order differs between processes
        return repr(sorted(map(repr, value))).encode()
    # The repr of another object may have its address in it, or leave out values.
    return repr(value).encode() if isinstance(value, (int, float, str)) else cloudpickle.dumps(value)


def digest(state: Any) -> str:
    """Return a short text that is equal for equal states."""
    summary, tensors = hashlib.sha256(), []
    for path, value in _leaves(state):
        summary.update(repr(path).encode() + _spelled(value))
        if isinstance(value, torch.Tensor) and value.numel():
            tensors.append(_dense(value))
    for batch in _batches(tensors):
        summary.update(_checksum(_joined(batch)))
    return summary.hexdigest()[:16]


def structure(tensors: Sequence[torch.Tensor]) -> str:
    """Like `digest`, for shapes and types alone."""
    return hashlib.sha256(b"".join(map(_spelled, tensors))).hexdigest()[:16]


def sample(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy a few values from both ends of a model, without waiting for its device."""
    return [local(tensor).to_dense().flatten()[:_SAMPLE].clone() for tensor in (*tensors[:1], *tensors[-1:])]


@dataclass(frozen=True)
class Copier:
    """Broadcasts nested state from one member of a group."""

    source: int
    group: Any
    secret: bytes | None = None  # or else the world's key

    def send(self, state: Callable[[], Any]) -> None:
        """All members raise NotCopied if `state` raises, or gives what cannot be pickled."""
        tensors: list[torch.Tensor] = []
        slots: dict[_Slot, _Slot] = {}

        def set_aside(value: Any, _: tuple) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            tensors.append(_dense(value))
            slot = _Slot(tuple(value.shape), value.dtype, value.is_cpu)
            return slots.setdefault(slot, slot)  # so that equal ones are pickled once

        try:
            outline = cloudpickle.dumps(_map_leaves(state(), set_aside))
        except Exception as error:
            self._broadcast(torch.tensor(0))
            raise NotCopied(f"This rank's state cannot be sent: {error}") from error
        signed = torch.frombuffer(bytearray(sign(outline, self.secret)), dtype=torch.uint8)
        self._broadcast(torch.tensor(len(signed)))
        self._broadcast(signed)
        for batch in _batches([tensor for tensor in tensors if tensor.numel()]):
            self._broadcast(_joined(batch))

    def receive(self, own: Any, device: torch.device) -> Any:
        """Return the source's state. Tensors of `own` that fit are overwritten, so no memory is added."""
        reusable = {path: value for path, value in _leaves(own) if isinstance(value, torch.Tensor)}
        tensors: list[torch.Tensor] = []

        def allot(slot: Any, path: tuple) -> Any:
            if not isinstance(slot, _Slot):
                return slot
            tensor = reusable.get(path)
            if tensor is None or not _fits(tensor, slot):
                tensor = torch.empty(slot.shape, dtype=slot.dtype, device="cpu" if slot.on_cpu else device)
            tensors.append(tensor.data)
            return tensor

        state = _map_leaves(self._receive_outline(), allot)
        for batch in _batches([tensor for tensor in tensors if tensor.numel()]):
            sizes = [piece.numel() for piece in batch]
            data = self._broadcast(self._empty(sum(sizes) * batch[0].element_size())).view(batch[0].dtype)
            for piece, values in zip(batch, data.split(sizes)):
                piece.copy_(values)
        return state

    def _receive_outline(self) -> Any:
        if not (size := int(self._broadcast(torch.tensor(0)))):
            raise NotCopied(f"Rank {self.source} could not send its state.")
        signed = bytes(self._broadcast(self._empty(size)).tolist())
        return pickle.loads(verified(signed, self.source, self.secret))

    def _empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=wire_device(self.group))

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(wire_device(self.group))
        dist.broadcast(tensor, self.source, self.group)
        return tensor


def _fits(tensor: torch.Tensor, slot: _Slot) -> bool:
    dense = tensor.layout == torch.strided and tensor.is_contiguous()
    return dense and _Slot(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) == slot
