"""`all_gather`: every rank's value, on every rank."""

from __future__ import annotations

import io
import pickle
from typing import Any

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import devices
from ezpz_nb.dist.wire import gather_objects, members
from ezpz_nb.protocol.errors import UsageError


def all_gather(value: Any, group: Any = None) -> list[Any]:
    """Return a copy of each rank's value, in the order of the ranks. The values may differ in any way.

    Tensors arrive without their autograd graph, and those of an accelerator on this rank's own.
    """
    ranks = members("all_gather", group)
    try:
        own: Any = _pack(value)
    except Exception as error:  # the peers are already waiting, and must hear of it
        own = f"cannot all_gather a {type(value).__name__}: {error}"
    gathered = gather_objects(own, group) if len(ranks) > 1 else [own]
    for rank, packed in zip(ranks, gathered):
        if isinstance(packed, str):
            raise UsageError(f"Rank {rank} {packed}")
    return [_unpack(body, tensors) for body, tensors in gathered]


def _pack(value: Any) -> tuple[bytes, list[Any]]:
    """Tensors go beside the pickle, which would carry a view's whole storage and the sender's device."""
    import torch

    from ezpz_nb.state.pickling import Pickler

    seen: dict[int, tuple[int, Any]] = {}  # holds each tensor, so that its id is not used again

    class Packer(Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if is_dtensor(item):
                raise UsageError("a DTensor is spread over ranks. Pass its to_local() or full_tensor().")
            if type(item) is torch.Tensor and not item.is_meta:
                return seen.setdefault(id(item), (len(seen), item))[0]
            return None

    body = io.BytesIO()
    Packer(body).dump(value)
    return body.getvalue(), [(each.detach().to("cpu", copy=True), each.is_cpu) for _, each in seen.values()]


def _unpack(body: bytes, sent: list[Any]) -> Any:
    tensors = [tensor if on_cpu else tensor.to(devices.own_device()) for tensor, on_cpu in sent]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return tensors[index]

    return Unpacker(io.BytesIO(body)).load()
