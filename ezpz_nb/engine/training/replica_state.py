"""Compares and copies nested state, such as an optimizer's, between ranks."""

from __future__ import annotations

import hmac
import pickle
import zlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.protocol.errors import EzpzError


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in a state that is sent ahead of its tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool


def _map_leaves(state: Any, kind: type, change: Any) -> Any:
    if isinstance(state, kind):
        return change(state)
    if type(state) is dict:
        return {key: _map_leaves(value, kind, change) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_map_leaves(value, kind, change) for value in state)
    return state


def _checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().to_dense().contiguous().view(-1)
    if flat.element_size() >= 4:
        return int(flat.view(torch.int32).sum(dtype=torch.int32))
    return int(flat.view(torch.int16 if flat.element_size() == 2 else torch.uint8).sum())


def digest(state: Any) -> int:
    if isinstance(state, torch.Tensor):
        return _checksum(state)
    if isinstance(state, dict):
        summary: Any = sorted((repr(key), digest(value)) for key, value in state.items())
    elif isinstance(state, (list, tuple)):
        summary = [digest(value) for value in state]
    else:  # other objects have an address in their repr, which differs between equal replicas
        summary = state if isinstance(state, (int, float, str)) else None
    return zlib.crc32(repr(summary).encode())


@dataclass(frozen=True)
class Copier:
    """Broadcasts nested state from one member of a group, a tensor at a time."""

    source: int
    group: Any
    device: torch.device
    secret: bytes

    def copy(self, state: Any) -> Any:
        tensors: list[torch.Tensor] = []

        def set_aside(tensor: torch.Tensor) -> _Slot:
            tensors.append(tensor.detach().to_dense())
            return _Slot(tuple(tensor.shape), tensor.dtype, tensor.device.type == "cpu")

        if dist.get_rank() != self.source:
            return _map_leaves(self._receive_outline(), _Slot, self._receive)
        outline = pickle.dumps(_map_leaves(state, torch.Tensor, set_aside))
        signed = torch.frombuffer(bytearray(self._sign(outline) + outline), dtype=torch.uint8)
        for tensor in (torch.tensor(len(signed)), signed, *tensors):
            dist.broadcast(tensor.to(self.device).contiguous(), self.source, self.group)
        return state

    def _receive_outline(self) -> Any:
        size = int(self._receive(_Slot((), torch.int64, True)))
        signed = bytes(self._receive(_Slot((size,), torch.uint8, True)).tolist())
        signature, outline = signed[:32], signed[32:]
        # A process group's sockets are not authenticated, so what comes over them must be.
        if not hmac.compare_digest(signature, self._sign(outline)):
            raise EzpzError(f"The state from rank {self.source} was altered on its way")
        return pickle.loads(outline)

    def _receive(self, slot: _Slot) -> torch.Tensor:
        tensor = torch.empty(slot.shape, dtype=slot.dtype, device=self.device)
        dist.broadcast(tensor, self.source, self.group)
        return tensor.cpu() if slot.on_cpu else tensor

    def _sign(self, data: bytes) -> bytes:
        return hmac.digest(self.secret, data, "sha256")
