"""Makes torch's set-up calls adopt the ranks' default group, which earlier models and recovery rest on."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ezpz_nb.dist import get_placement, world
from ezpz_nb.protocol.errors import UsageError


def adopt() -> None:
    init, destroy, pid = dist.init_process_group, dist.destroy_process_group, os.getpid()

    def is_held() -> bool:
        return world.is_held() and dist.is_initialized() and os.getpid() == pid

    @functools.wraps(init)
    def init_process_group(*arguments: Any, **options: Any) -> None:
        if os.getpid() == pid:
            world.show_group()
        if not is_held():
            return init(*arguments, **options)
        _check(inspect.signature(init).bind(*arguments, **options).arguments)
        dist.barrier()  # torch's own call is a meeting too, and scripts count on that

    @functools.wraps(destroy)
    def destroy_process_group(group: Any = None) -> None:
        if not is_held() or (group is not None and group is not dist.group.WORLD):
            destroy(group)
        else:
            world.hide_group()

    for module in (dist, distributed_c10d):
        vars(module).update(
            init_process_group=init_process_group, destroy_process_group=destroy_process_group
        )


def _libraries(backend: str) -> set[str]:
    """The names in `gloo` or `cpu:gloo,cuda:nccl`."""
    names = {part.rpartition(":")[2].strip() for part in backend.lower().split(",")}
    return {"nccl" if name == "nccl2" else name for name in names} - {"undefined"}


def _check(asked: dict[str, Any]) -> None:
    place, backend = get_placement(), str(dist.get_backend())
    start = "init_process_group asks for"
    if (size := asked.get("world_size", -1)) not in (-1, place.world_size):
        raise UsageError(
            f"{start} {size} ranks, and the cluster has {place.world_size}: "
            f"run %ezpz_cluster restart -n {size}, or leave world_size out."
        )
    if (rank := asked.get("rank", -1)) not in (-1, place.rank):
        raise UsageError(
            f"{start} rank {rank} on rank {place.rank}: pass int(os.environ['RANK']), or leave rank out."
        )
    if missing := _libraries(wanted := str(asked.get("backend") or "undefined")) - _libraries(backend):
        if "nccl" in missing and "cuda" not in place.device:
            remedy = f"their device is {place.device}, and NCCL needs GPUs"
        else:
            remedy = f"run %env TORCH_BACKEND={wanted} and %ezpz_cluster restart"
        raise UsageError(
            f"{start} the backend {wanted}, and the ranks' group has {backend}: {remedy}. "
            "With no backend named, the call takes the group as it is."
        )
    device, own = asked.get("device_id"), torch.device(place.device)
    if isinstance(device, int):
        device = torch.device(own.type, device)
    if device is not None and (device := torch.device(device)).type != "cpu" and device != own:
        raise UsageError(f"{start} the device {device}, and this rank has {own}: leave device_id out.")
