"""Collectives on plain values. They use torch.distributed, because Stop cannot interrupt an MPI call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ezpz_nb.dist import devices, placement
from ezpz_nb.dist.reductions import all_reduce
from ezpz_nb.dist.wire import broadcast_object, gather_objects, is_single_process, wire_device
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.ranks import check_rank

__all__ = ["all_reduce", "barrier", "broadcast", "gather_objects", "rank_zero_first", "wire_device"]


def barrier(device: Any = None, group: Any = None, async_op: bool = False, device_ids: Any = None) -> Any:
    """Wait for the ranks of `group`, by default all. With `async_op`, return the handle to wait on."""
    import torch
    import torch.distributed as dist

    if is_single_process("barrier"):
        done: Any = torch.futures.Future()
        done.set_result(None)
        return done if async_op else None
    if (
        device_ids is None
        and group != dist.GroupMember.NON_GROUP_MEMBER
        and dist.get_backend(group) == "nccl"
    ):
        index = device
        if device is not None and not isinstance(device, int):
            index = torch.device(device).index
        device_ids = [devices.own_device().index if index is None else index]
    return dist.barrier(group=group, async_op=async_op, device_ids=device_ids)


def broadcast(obj: Any, root: int = 0) -> Any:
    """Return rank `root`'s object on every rank of a world that is set up."""
    check_rank(root, placement.world_size())
    if is_single_process("broadcast"):
        return obj
    import cloudpickle
    import torch.distributed as dist

    is_root = dist.get_rank() == root
    sent: Any = None  # the pickle as bytes, or an error message as text
    if is_root:
        try:
            sent = cloudpickle.dumps(obj)
        except Exception as error:  # the other ranks are waiting, so send them the error
            sent = f"Rank {root} cannot broadcast a {type(obj).__name__}: {error}"
    sent = broadcast_object(sent, root)
    if isinstance(sent, str):
        raise UsageError(sent)
    return obj if is_root else cloudpickle.loads(sent)


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Run the block on rank 0, then on the others: for downloads and caches. Every rank must enter it."""
    if placement.get_rank() != 0:
        failure = broadcast(None)
        if failure:
            raise EzpzError(f"Rank 0 failed in rank_zero_first, with {failure}")
        yield
        return
    is_single_process("rank_zero_first")  # raises now, not after the block, if the group is missing
    try:
        yield
    except Exception as error:
        broadcast(f"{type(error).__name__}: {error}")
        raise
    broadcast(None)
