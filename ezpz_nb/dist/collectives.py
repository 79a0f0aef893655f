"""Collectives on plain values. They go through torch.distributed, which Stop can free, and never MPI."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import devices, placement
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.ranks import check_rank

if TYPE_CHECKING:
    import torch

_REDUCTIONS = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX", "prod": "PRODUCT"}
_OTHER_NAMES = {"avg": "mean", "product": "prod"}


def _alone(what: str) -> bool:
    """Whether this is a single process with no group. Several ranks with none are a mistake."""
    if placement.has_group():
        return False
    size = placement.world_size()
    if size > 1:
        raise UsageError(f"{what} needs a process group for its {size} ranks: call setup_torch() first.")
    return True


def wire_device(group: Any = None) -> torch.device:
    """The device whose tensors a group can send."""
    import torch
    import torch.distributed as dist

    if "gloo" not in dist.get_backend(group) and (own := devices.own_device()).type in devices.ACCELERATORS:
        return own
    return torch.device("cpu")


def gather_objects(value: Any, group: Any = None) -> list[Any]:
    """Collective: return every member's value."""
    import torch.distributed as dist

    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def barrier(device: Any = None, group: Any = None, async_op: bool = False, device_ids: Any = None) -> Any:
    """Wait for the ranks of `group`, by default all. With `async_op`, return the handle to wait on."""
    import torch
    import torch.distributed as dist

    if _alone("barrier"):
        done: Any = torch.futures.Future()
        done.set_result(None)
        return done if async_op else None
    if (
        device_ids is None
        and group != dist.GroupMember.NON_GROUP_MEMBER
        and dist.get_backend(group) == "nccl"
    ):
        index = device if isinstance(device, int) or device is None else torch.device(device).index
        device_ids = [devices.own_device().index if index is None else index]
    return dist.barrier(group=group, async_op=async_op, device_ids=device_ids)


def broadcast(obj: Any, root: int = 0) -> Any:
    """Return rank `root`'s object on every rank. Functions and classes defined in a cell travel too."""
    check_rank(root, placement.world_size())
    if _alone("broadcast"):
        return obj
    import cloudpickle
    import torch.distributed as dist

    sender = dist.get_rank() == root
    box: list[Any] = [None]
    if sender:
        try:
            box[0] = cloudpickle.dumps(obj)
        except Exception as error:  # the peers are already waiting, and must hear of it
            box[0] = f"Rank {root} cannot broadcast a {type(obj).__name__}: {error}"
    dist.broadcast_object_list(box, src=root)
    if isinstance(box[0], str):
        raise UsageError(box[0])
    return obj if sender else cloudpickle.loads(box[0])


def all_reduce(value: Any, op: Any = "sum", group: Any = None) -> Any:
    """Combine a number, list, array or tensor over the ranks, and return a new one of the same kind.

    `op` is `sum`, `mean`, `min`, `max` or `prod`.
    """
    import numpy
    import torch
    import torch.distributed as dist

    name = str(getattr(op, "name", op)).lower()
    name = _OTHER_NAMES.get(name, name)
    if name not in _REDUCTIONS:
        raise UsageError(f"Unknown reduction {op!r}: choose sum, mean, min, max or prod.")
    if isinstance(value, torch.Tensor):
        tensor = value.detach().clone(memory_format=torch.contiguous_format)
    else:
        try:
            tensor = torch.from_numpy(numpy.array(value, order="C"))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"all_reduce takes a number, a list of numbers, an array or a tensor, not {value!r:.60}."
            ) from None
    tensor = tensor.long() if tensor.dtype == torch.bool else tensor
    plain = not isinstance(value, (torch.Tensor, numpy.ndarray))
    size = 1
    if not _alone("all_reduce"):
        size = dist.get_world_size(group)
        reduction = getattr(dist.ReduceOp, _REDUCTIONS[name])
        if plain:
            tensor = _reduce_numbers(tensor, reduction, group)
        else:
            sent = tensor.to(wire_device(group))
            dist.all_reduce(sent, reduction, group)
            tensor = sent.to(tensor.device)
    tensor = tensor / size if name == "mean" and not plain else tensor
    if not plain:
        return tensor if isinstance(value, torch.Tensor) else tensor.numpy()
    result = (tensor.double() / size if name == "mean" else tensor).tolist()
    return tuple(result) if isinstance(value, tuple) else result


def _reduce_numbers(tensor: torch.Tensor, reduction: Any, group: Any) -> torch.Tensor:
    """One rank may hold the integer 0 where the others hold floats, so agree on the type first."""
    import torch
    import torch.distributed as dist

    device = wire_device(group)
    any_float = torch.tensor(int(tensor.is_floating_point()), device=device)
    dist.all_reduce(any_float, dist.ReduceOp.MAX, group)
    sent = tensor.to(device, torch.float64 if any_float.item() else torch.int64)
    dist.all_reduce(sent, reduction, group)
    return sent.cpu()


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Run the block on rank 0, then on the others: for downloads and caches. Every rank must enter it."""
    if placement.get_rank() != 0:
        failure = broadcast(None)
        if failure:
            raise EzpzError(f"Rank 0 failed in rank_zero_first, with {failure}")
        yield
        return
    _alone("rank_zero_first")
    try:
        yield
    except Exception as error:
        broadcast(f"{type(error).__name__}: {error}")
        raise
    broadcast(None)
