"""Sends signed pickles over a process group. The collectives on plain values are built on this."""

from __future__ import annotations

import hmac
import pickle
from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import accelerator, devices, placement, world
from ezpz_nb.protocol.errors import EzpzError, UsageError

if TYPE_CHECKING:
    import torch

_SIGNATURE_BYTES = 32


def is_single_process(what: str) -> bool:
    """Whether this is one process with no process group. Several ranks with none raise UsageError."""
    if placement.has_group():
        return False
    size = placement.world_size()
    if size > 1:
        raise UsageError(f"{what} needs a process group for its {size} ranks: call setup_torch() first.")
    return True


def members(what: str, group: Any = None) -> list[int]:
    """The world ranks of `group`, in its own order."""
    import torch.distributed as dist

    if is_single_process(what):
        return [0]
    if dist.get_rank(group) < 0:
        raise UsageError(f"Rank {dist.get_rank()} is not in this group: call {what} on its members only.")
    return dist.get_process_group_ranks(group or dist.group.WORLD)  # type: ignore[arg-type]


def wire_device(group: Any = None) -> torch.device:
    """The device whose tensors a group can send."""
    import torch
    import torch.distributed as dist

    if "gloo" not in dist.get_backend(group):
        own = devices.own_device()
        if accelerator.is_accelerator(own.type):
            return own
    return torch.device("cpu")


def sign(data: bytes, key: bytes | None = None) -> bytes:
    """Prefix `data` with an HMAC. A process group's sockets are not authenticated, and pickles run code."""
    return _signature(data, key) + data


def verified(signed: bytes, sender: int, key: bytes | None = None) -> bytes:
    signature = signed[:_SIGNATURE_BYTES]
    data = signed[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _signature(data, key)):
        raise EzpzError(
            f"What came from rank {sender} has a wrong signature, and was not read. Either the ranks are in "
            "different collectives, or somebody else has written to their sockets."
        )
    return data


def _signature(data: bytes, key: bytes | None) -> bytes:
    return hmac.digest(key or world.signing_key(), data, "sha256")


def gather_objects(value: Any, group: Any = None, to_first: bool = False) -> list[Any]:
    """Collective: return every member's value. With `to_first`, the other members get nothing."""
    import torch
    import torch.distributed as dist

    own = _as_tensor(value, group)
    ranks = members("gather", group)
    sizes = [torch.zeros((), dtype=torch.int64, device=own.device) for _ in ranks]
    dist.all_gather(sizes, torch.tensor(len(own), device=own.device), group)
    lengths = torch.stack(sizes).tolist()
    padded = torch.nn.functional.pad(own, (0, max(lengths) - len(own)))
    if not to_first:
        parts = [torch.empty_like(padded) for _ in ranks]
        dist.all_gather(parts, padded, group)
    elif dist.get_rank() == ranks[0]:
        parts = [torch.empty_like(padded) for _ in ranks]
        dist.gather(padded, parts, ranks[0], group)
    else:
        dist.gather(padded, None, ranks[0], group)
        return []
    return [_from_tensor(part[:length], rank) for part, length, rank in zip(parts, lengths, ranks)]


def broadcast_object(value: Any, root: int) -> Any:
    """Collective: return the root's value."""
    import torch
    import torch.distributed as dist

    is_root = dist.get_rank() == root
    data = _as_tensor(value if is_root else None, None)
    size = torch.tensor(len(data), device=data.device)
    dist.broadcast(size, root)
    if not is_root:
        data = data.new_empty(int(size))
    dist.broadcast(data, root)
    return value if is_root else _from_tensor(data, root)


def _as_tensor(value: Any, group: Any) -> torch.Tensor:
    import torch

    return torch.frombuffer(bytearray(sign(pickle.dumps(value))), dtype=torch.uint8).to(wire_device(group))


def _from_tensor(data: torch.Tensor, sender: int) -> Any:
    return pickle.loads(verified(data.cpu().numpy().tobytes(), sender))
