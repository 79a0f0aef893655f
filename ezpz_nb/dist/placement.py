"""Where this process runs: its rank, its node, and its place on that node."""

from __future__ import annotations

import math
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ezpz_nb.dist import mpi
from ezpz_nb.dist.launcher import LauncherInfo, read_launcher_info


@dataclass(frozen=True)
class Placement:
    """`device` is text, such as `cuda:1`. `hosts` has one name a node, and is empty before set-up."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_index: int
    num_nodes: int
    host: str
    device: str = ""
    hosts: tuple[str, ...] = ()


_measured: Placement | None = None


def set_measured(placement: Placement) -> None:
    global _measured
    _measured = placement


def measured() -> Placement | None:
    """The placement that set-up measured, unless the user has since made a group that contradicts it."""
    if _measured is not None and _group_identity() in (None, (_measured.rank, _measured.world_size)):
        return _measured
    return None


def current() -> Placement:
    """The measured placement, else an estimate from the launcher's variables. It may lack the device."""
    placement = measured()
    if placement is not None:
        return placement
    launch = read_launcher_info(os.environ)
    identity = _group_identity()
    if identity is None and launch.mpi:
        identity = _mpi_identity()
    if identity is not None:
        rank, size = identity
        if rank != launch.rank or launch.name == "python":
            launch = LauncherInfo(launch.name)  # the variables do not describe this group, so drop them
        launch = replace(launch, rank=rank, world_size=size)
    return estimate(launch)


def world_size() -> int:
    """The number of ranks. Some launchers give it only through MPI, which this then initialises."""
    if measured() is None and not has_group():
        launch = read_launcher_info(os.environ)
        if launch.world_size is None:
            mpi.connect(launch)
    return current().world_size


def estimate(launch: LauncherInfo) -> Placement:
    """Fill in what the variables lack, assuming equal nodes that were filled one after another."""
    size = launch.world_size or launch.rank + 1
    per_node = launch.local_world_size or math.ceil(size / (launch.num_nodes or 1))
    node_index = launch.rank // per_node if launch.node_index is None else launch.node_index
    return Placement(
        rank=launch.rank,
        world_size=size,
        local_rank=launch.rank % per_node if launch.local_rank is None else launch.local_rank,
        local_world_size=per_node,
        node_index=node_index,
        num_nodes=launch.num_nodes or max(math.ceil(size / per_node), node_index + 1),
        host=get_hostname(),
    )


def measure(rank: int, nodes: Sequence[str], hosts: Sequence[str]) -> Placement:
    """Place `rank`, given every rank's node identity and host name."""
    host_of = dict(zip(nodes, hosts))
    return Placement(
        rank=rank,
        world_size=len(nodes),
        local_rank=nodes[:rank].count(nodes[rank]),
        local_world_size=nodes.count(nodes[rank]),
        node_index=list(host_of).index(nodes[rank]),
        num_nodes=len(host_of),
        host=hosts[rank],
        hosts=tuple(host_of.values()),
    )


def has_group() -> bool:
    """Whether torch's default process group exists. torch is not imported to find out."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _group_identity() -> tuple[int, int] | None:
    if not has_group():
        return None
    dist = sys.modules["torch.distributed"]
    try:
        return dist.get_rank(), dist.get_world_size()
    except (RuntimeError, ValueError):  # another thread has just destroyed the group
        return None


def _mpi_identity() -> tuple[int, int] | None:
    comm = mpi.running_world()
    return None if comm is None else (comm.Get_rank(), comm.Get_size())


def get_rank() -> int:
    """This process's rank in the world."""
    return current().rank


def get_local_rank() -> int:
    """This process's rank among those of its node."""
    return current().local_rank


def get_node_index() -> int:
    """The index of this node. Rank 0's node is 0."""
    return current().node_index


def get_num_nodes(hostfile: str | os.PathLike[str] | None = None) -> int:
    """The number of nodes that have ranks, or of the distinct hosts in `hostfile`."""
    if hostfile is None:
        return current().num_nodes
    from ezpz_nb.job.hosts.hostfile import read_hostfile

    return len(read_hostfile(hostfile).names)


def get_hostname() -> str:
    """This machine's name, with no DNS look-up."""
    return socket.gethostname()
