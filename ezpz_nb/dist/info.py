"""Functions that describe the ranks and the machine. They change nothing."""

from __future__ import annotations

import os
import shlex
from typing import Any

from ezpz_nb.dist import devices, placement
from ezpz_nb.dist.logs import get_logger, log_dict_as_bulleted_list
from ezpz_nb.dist.options import normalize_framework
from ezpz_nb.protocol.errors import EzpzError, UsageError


def get_world_size_in_use() -> int:
    """The number of ranks."""
    return placement.world_size()


def get_world_size_total() -> int:
    """The ranks that the job has room for, at one a device. With no accelerators, the ranks in use."""
    return _rank_capacity(_hosts(_allocation(None)))


def get_world_size(total: bool = False, in_use: bool = False) -> int:
    """The number of ranks; with `total`, the number that the job has room for."""
    if total and in_use:
        raise UsageError("Ask for total or for in_use, not both.")
    return get_world_size_total() if total else get_world_size_in_use()


def query_environment() -> dict[str, int]:
    """`world_size`, `rank` and `local_rank`."""
    size = placement.world_size()  # first, since it may initialise MPI, which changes the placement
    place = placement.current()
    return {"world_size": size, "rank": place.rank, "local_rank": place.local_rank}


def get_machine(hostname: str | None = None) -> str:
    """The name of the supercomputer that a host belongs to, else the host's own name."""
    from ezpz_nb.job.machines import machine_for

    hostname = hostname or placement.get_hostname()
    machine = machine_for(hostname)
    return machine.name if machine else hostname


def get_dist_info(
    framework: str | None = None, verbose: bool | None = None, hostfile: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Where and how this rank runs. With `verbose`, rank 0 logs it too."""
    framework = None if framework is None else normalize_framework(framework)
    place = devices.get_placement()
    allocation = _allocation(hostfile)
    hosts = list(allocation.hosts) if hostfile else _hosts(allocation)
    kind = devices.get_torch_device_type()
    info = {
        "DEVICE": kind,
        "DEVICE_ID": place.device,
        "DISTRIBUTED_BACKEND": devices.backend_in_use(),
        "GPUS_PER_NODE": devices.get_gpus_per_node(),
        "HOSTS": hosts,
        "HOSTFILE": os.fspath(hostfile) if hostfile else _scheduler_hostfile(),
        "HOSTNAME": place.host,
        "LOCAL_RANK": place.local_rank,
        "MACHINE": get_machine(),
        "NUM_NODES": len(hosts) if hostfile else place.num_nodes,
        "NGPUS": 0 if kind == "cpu" else place.world_size,
        "NGPUS_AVAILABLE": len(hosts) * devices.get_gpus_per_node(),
        "NODE_ID": place.node_index,
        "RANK": place.rank,
        "SCHEDULER": (getattr(allocation, "scheduler", None) or "local").upper(),
        "WORLD_SIZE_TOTAL": _rank_capacity(hosts),
        "WORLD_SIZE_IN_USE": place.world_size,
        "LAUNCH_CMD": _launch_command(place, hostfile),
    }
    if framework is not None:
        info["FRAMEWORK"] = framework
    if verbose:
        log_dict_as_bulleted_list(info, "dist_info")
    return info


def print_dist_setup(framework: str | None = None, hostfile: str | os.PathLike[str] | None = None) -> str:
    """Log and return one line that says where this rank runs, with `framework` and `hostfile` if given."""
    place = devices.get_placement()
    line = (
        f"[host={place.host}][device={place.device}][backend={devices.backend_in_use()}]"
        f"[rank={place.rank}/{place.world_size}][local_rank={place.local_rank}/{place.local_world_size}]"
        f"[node={place.node_index}/{place.num_nodes}]"
    )
    if framework is not None:
        line += f"[framework={normalize_framework(framework)}]"
    if hostfile is not None:
        line += f"[hostfile={os.fspath(hostfile)}][hosts={placement.get_num_nodes(hostfile)}]"
    get_logger("ezpz_nb.dist").info("%s", line)
    return line


def _allocation(hostfile: Any) -> Any:
    from ezpz_nb.job import LaunchOptions, find_allocation

    if hostfile:
        return find_allocation(LaunchOptions(hostfile=os.fspath(hostfile)))
    try:
        return find_allocation()
    except EzpzError:  # a job's node file may exist on its first node only
        return None


def _scheduler_hostfile() -> str | None:
    from ezpz_nb.job.schedulers import SCHEDULERS

    for scheduler in SCHEDULERS:
        if nodefile := os.environ.get(scheduler.nodefile_variable):
            return nodefile
    return None


def _hosts(allocation: Any) -> list[str]:
    place = placement.current()
    if getattr(allocation, "scheduler", None) and len(allocation.hosts) >= place.num_nodes:
        return list(allocation.hosts)
    return list(place.hosts or [place.host])


def _rank_capacity(hosts: list[str]) -> int:
    return max(get_world_size_in_use(), len(hosts) * devices.get_gpus_per_node())


def _launch_command(place: placement.Placement, hostfile: Any) -> str:
    """Return an `ezpz-nb launch` command that would start the same number of ranks."""
    words = ["ezpz-nb", "launch", "-n", str(place.world_size)]
    if place.num_nodes > 1 and place.local_world_size * place.num_nodes == place.world_size:
        words += ["--ppn", str(place.local_world_size)]
    if hostfile:
        words += ["--hostfile", os.fspath(hostfile)]
    return shlex.join(words)
