"""Reports on the world and the machine. They change nothing."""

from __future__ import annotations

import os
from typing import Any

from ezpz_nb.dist import devices, placement


def get_world_size_in_use() -> int:
    """The number of ranks."""
    return placement.current().world_size


def get_world_size_total() -> int:
    return get_world_size_in_use()


def get_world_size(total: bool = False, in_use: bool = False) -> int:
    return get_world_size_total() if total else get_world_size_in_use()


def query_environment() -> dict[str, int]:
    place = placement.current()
    return {"world_size": place.world_size, "rank": place.rank, "local_rank": place.local_rank}


def get_machine(hostname: str | None = None) -> str:
    from ezpz_nb.job import machine_for

    return machine_for(hostname or placement.get_hostname(), os.environ)


def get_dist_info(framework: str | None = None, verbose: bool | None = None, hostfile: Any = None) -> dict:
    return {"DEVICE": devices.get_torch_device_type(), "RANK": placement.get_rank()}


def print_dist_setup() -> str:
    return str(get_dist_info())
