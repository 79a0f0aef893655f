"""Digests nested training state, such as an optimizer's, without copying its tensors off their device.

Those on a device are summed in batches, so the time follows the bytes and not the number of layers.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ezpz_nb.state.digests import Digester, digest_text
from ezpz_nb.state.tensors import digest_values, local
from ezpz_nb.state.walking import Path, is_atom, walk

_BATCH_BYTES = 32 << 20
_ROW_LENGTH = 1021  # a prime, so that the rows of a layer do not line up with it
_SAMPLE_LENGTH = 256
_DIGEST_LENGTH = 16


class _StrictDigester(Digester):
    is_strict = True  # state that cannot be pickled cannot be copied to another rank either


def is_function(value: Any) -> bool:
    return callable(value) and inspect.isroutine(value)


def _is_container(value: Any) -> bool:
    return type(value) in (list, tuple) or isinstance(value, Mapping)


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in (list, tuple):
        return enumerate(value)
    if isinstance(value, Mapping):  # ranks may have filled a dict in different orders
        return [(key, value[key]) for key in sorted(value, key=repr)]
    return ()


def tensors_in(state: Any) -> Iterator[tuple[Path, torch.Tensor]]:
    for path, value in walk(state, _children, math.inf):
        if isinstance(value, torch.Tensor):
            yield path, value


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, strided and contiguous."""
    own = local(tensor)
    if own.layout != torch.strided:
        own = own.to_dense()
    return own.contiguous()


def batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield lists of flat views of contiguous tensors. Each list has one dtype and a bounded size."""
    by_kind: dict[tuple[torch.dtype, bool], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            by_kind.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor.view(-1))
    for alike in by_kind.values():
        limit = _BATCH_BYTES // alike[0].element_size()
        batch: list[torch.Tensor] = []
        size = 0
        for flat in alike:
            for piece in flat.split(limit) if flat.numel() > limit else [flat]:
                if size + piece.numel() > limit:
                    yield batch
                    batch, size = [], 0
                batch.append(piece)
                size += piece.numel()
        yield batch


def joined_bytes(batch: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([piece.to(batch[0].device) for piece in batch]).view(torch.uint8)


def _checksum(data: torch.Tensor) -> list[int]:
    """Sum the bytes on their device, by rows and by columns, to notice values that have changed places."""
    padded = torch.nn.functional.pad(data, (0, -data.numel() % (4 * _ROW_LENGTH)))
    grid = padded.view(torch.int32).view(-1, _ROW_LENGTH)
    return torch.cat([grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32)]).tolist()


def digest_state(state: Any) -> str:
    """Return a short text that is equal for equal states. Functions in the state do not count."""
    digester = _StrictDigester()
    outline: list[Any] = []
    tensors = []
    for path, value in walk(state, _children, math.inf):
        if isinstance(value, torch.Tensor):
            outline.append((path, tuple(value.shape), value.dtype))
            tensors.append(dense(value))
        elif is_atom(value):
            outline.append((path, value))
        elif not _is_container(value) and not is_function(value):
            outline.append((path, digester.digest(value)))
    on_host = digest_values(tensor for tensor in tensors if tensor.is_cpu)  # which reads them where they are
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    checksums = [_checksum(joined_bytes(batch)) for batch in batches(on_device)]
    return digest_text(repr([outline, on_host, checksums]))[:_DIGEST_LENGTH]


def digest_shapes(tensors: Sequence[torch.Tensor]) -> str:
    return digest_text(repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors]))[:_DIGEST_LENGTH]


def sample(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy a few values of the first and the last tensor, without waiting for their device."""
    ends = [*tensors[:1], *tensors[-1:]]
    return [local(tensor).to_dense().flatten()[:_SAMPLE_LENGTH].clone() for tensor in ends]
