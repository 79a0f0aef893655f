"""Broadcasts nested state, such as an optimizer's, from one rank to the others of a process group."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from ezpz_nb.dist.wire import sign, verified, wire_device
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.state.checksums import batches, dense, is_function, joined_bytes, tensors_in
from ezpz_nb.state.walking import Path


class NotCopied(EzpzError):
    """A state could not be read, pickled or loaded. The ranks are still in step with each other."""


class _Placeholder(NamedTuple):
    """Stands for a tensor in the outline of a state, which is sent ahead of the tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Placeholder:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    def fits(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.is_contiguous() and self == _Placeholder.of(tensor)


def _map_leaves(state: Any, change: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """Rebuild the containers. Functions are left out, since a bound method would bring its object along."""
    if isinstance(state, dict):
        rebuilt = state.copy()  # of the same class
        rebuilt.clear()
        for key, value in state.items():
            if not is_function(value):
                rebuilt[key] = _map_leaves(value, change, (*path, key))
        if hasattr(state, "__dict__") and hasattr(rebuilt, "__dict__"):
            vars(rebuilt).update(vars(state))  # a module's state dict has its versions there
        return rebuilt
    if type(state) in (list, tuple):
        return type(state)(_map_leaves(value, change, (*path, index)) for index, value in enumerate(state))
    return change(state, path)


@dataclass(frozen=True)
class Copier:
    source: int
    group: Any
    secret: bytes | None = None  # signs the outline; by default, the key that all ranks share does

    def send(self, read_state: Callable[[], Any]) -> None:
        """If the state cannot be read or pickled, all members of the group raise NotCopied."""
        tensors: list[torch.Tensor] = []
        placeholders: dict[_Placeholder, _Placeholder] = {}  # so that equal ones are pickled once

        def set_aside(value: Any, _: Path) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            tensors.append(dense(value))
            placeholder = _Placeholder.of(value)
            return placeholders.setdefault(placeholder, placeholder)

        try:
            outline = cloudpickle.dumps(_map_leaves(read_state(), set_aside))
        except Exception as error:
            self._broadcast(torch.tensor(0))
            raise NotCopied(f"This rank's state cannot be sent: {error}") from error
        signed = torch.frombuffer(bytearray(sign(outline, self.secret)), dtype=torch.uint8)
        self._broadcast(torch.tensor(len(signed)))
        self._broadcast(signed)
        for batch in batches(tensors):
            self._broadcast(joined_bytes(batch))

    def receive(self, own_state: Any, device: torch.device) -> Any:
        """Return the source's state. Tensors of `own_state` that fit are overwritten, to spare memory."""
        reusable = dict(tensors_in(own_state))
        tensors: list[torch.Tensor] = []

        def allocate(value: Any, path: Path) -> Any:
            if not isinstance(value, _Placeholder):
                return value
            tensor = reusable.get(path)
            if tensor is None or not value.fits(tensor):
                tensor = torch.empty(value.shape, dtype=value.dtype, device="cpu" if value.on_cpu else device)
            tensors.append(tensor.data)
            return tensor

        state = _map_leaves(self._receive_outline(), allocate)
        for batch in batches(tensors):
            sizes = [piece.numel() for piece in batch]
            data = self._broadcast(self._empty(sum(sizes) * batch[0].element_size())).view(batch[0].dtype)
            for piece, values in zip(batch, data.split(sizes)):
                piece.copy_(values)
        return state

    def _receive_outline(self) -> Any:
        size = int(self._broadcast(torch.tensor(0)))
        if not size:
            raise NotCopied(f"Rank {self.source} could not send its state.")
        signed = bytes(self._broadcast(self._empty(size)).tolist())
        return pickle.loads(verified(signed, self.source, self.secret))

    def _empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=wire_device(self.group))

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(wire_device(self.group))
        dist.broadcast(tensor, self.source, self.group)
        return tensor
