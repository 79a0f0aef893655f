"""The data, pipeline, context and tensor-parallel groups, and the DeviceMesh over them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import devices, placement
from ezpz_nb.dist.options import check_parallel_sizes
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

# Outermost first. Tensor parallelism communicates most, so its ranks are neighbours.
DIMENSIONS = ("dp", "pp", "cp", "tp")
# The ranks that hold the same parameters and see different data, so that they average their gradients.
REPLICAS = "dp+cp"


@dataclass(frozen=True)
class Layout:
    """The size of each of DIMENSIONS."""

    shape: tuple[int, ...]

    @classmethod
    def of(cls, world_size: int, tp: int = 1, pp: int = 1, cp: int = 1) -> Layout:
        return cls((check_parallel_sizes(world_size, tp, pp, cp), int(pp), int(cp), int(tp)))

    def size(self, dimension: str) -> int:
        return self.shape[DIMENSIONS.index(dimension)]

    def coordinate(self, dimension: str, rank: int) -> int:
        return rank // self._stride(dimension) % self.size(dimension)

    def peers(self, dimension: str, rank: int) -> list[int]:
        """The ranks that differ from `rank` along this dimension only, with `rank` itself."""
        stride = self._stride(dimension)
        first = rank - self.coordinate(dimension, rank) * stride
        return list(range(first, first + self.size(dimension) * stride, stride))

    def partition(self, *dimensions: str) -> list[list[int]]:
        """All groups of ranks that differ along these dimensions only."""
        others = [dimension for dimension in DIMENSIONS if dimension not in dimensions]
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(math.prod(self.shape)):
            groups.setdefault(tuple(self.coordinate(other, rank) for other in others), []).append(rank)
        return list(groups.values())

    def _stride(self, dimension: str) -> int:
        return math.prod(self.shape[DIMENSIONS.index(dimension) + 1 :])


@dataclass
class _ParallelGroups:
    """One layout's process groups, valid for as long as `world` is the default group."""

    layout: Layout
    backends: Mapping[str, str]
    timeout: timedelta
    world: Any
    by_dimension: dict[str, Any] = field(default_factory=dict)
    mesh: Any = None
    by_members: dict[Any, Any] = field(default_factory=dict)  # a cache, by the lists of ranks and the backend

    def split(self, members: list[list[int]], backend: str | None) -> Any:
        """Collective the first time: make a group of each list, and return the one that has this rank."""
        import torch.distributed as dist

        from ezpz_nb.compat import c10d

        backend = None if backend == dist.get_backend() else backend
        if len(members) == 1 and backend is None:
            return self.world
        key = (tuple(map(tuple, members)), backend)
        if key in self.by_members:
            return self.by_members[key]
        if len(members[0]) == 1:
            # Even a group of one rank cannot be made lazily: torch names groups by counting them, and the
            # count must be the same on every rank.
            with c10d.on_default_device():
                own = dist.new_group([dist.get_rank()], self.timeout, backend, use_local_synchronization=True)
        else:
            own, _ = dist.new_subgroups_by_enumeration(members, self.timeout, backend)
        self.by_members[key] = own
        return own


_groups: _ParallelGroups | None = None


def build(layout: Layout, backends: Mapping[str, str], timeout: timedelta) -> None:
    """Collective: make the groups, unless the very same exist. `backends` is keyed by dimension."""
    global _groups
    import torch.distributed as dist

    present = _current_groups()
    if present is not None and (present.layout, present.backends) == (layout, backends):
        return
    groups = _ParallelGroups(layout, backends, timeout, dist.group.WORLD)
    for dimension in DIMENSIONS:
        groups.by_dimension[dimension] = groups.split(layout.partition(dimension), backends.get(dimension))
    groups.by_dimension[REPLICAS] = groups.split(layout.partition("dp", "cp"), backends.get("dp"))
    _groups = groups


def ensure(timeout: timedelta) -> None:
    """Collective, unless the groups exist: make those of plain data parallelism."""
    if _current_groups() is None:
        build(Layout.of(placement.current().world_size), {}, timeout)


def rebuild() -> None:
    """Collective: make the last layout's groups in a new default group."""
    if _groups is not None:
        build(_groups.layout, _groups.backends, _groups.timeout)


def describe() -> tuple[tuple[int, ...], dict[str, str]] | None:
    """The last layout's sizes and backends, even if its groups have been closed."""
    return (_groups.layout.shape, dict(_groups.backends)) if _groups else None


def forget() -> None:
    global _groups
    _groups = None


def exists() -> bool:
    return _current_groups() is not None


def layout() -> Layout:
    """The present layout. Before set-up, every rank is data parallel."""
    groups = _current_groups()
    return groups.layout if groups else Layout.of(placement.current().world_size)


def group(dimension: str) -> ProcessGroup:
    return _require_groups().by_dimension[dimension]


def get_device_mesh() -> DeviceMesh:
    """The mesh, with the dimensions `dp`, `pp`, `cp` and `tp`. Slice it by name: `mesh["tp"]`."""
    groups = _require_groups()
    if groups.mesh is None:
        groups.mesh = mesh_over(
            [groups.by_dimension[dimension] for dimension in DIMENSIONS],
            list(range(math.prod(groups.layout.shape))),
            dict(zip(DIMENSIONS, groups.layout.shape)),
        )
    return groups.mesh


def replica_mesh(shard_size: int | None = None) -> DeviceMesh:
    """A mesh of this rank's replicas. With `shard_size` it has two dimensions, and is collective."""
    import torch.distributed as dist

    groups = _require_groups()
    replica_sets = groups.layout.partition("dp", "cp")
    own = next(replicas for replicas in replica_sets if dist.get_rank() in replicas)
    if shard_size is None:
        return mesh_over([groups.by_dimension[REPLICAS]], own, {"shard": len(own)})
    replicate_ranks = []  # each list holds copies of one shard
    shard_ranks = []  # each list holds one whole model between its ranks
    for replicas in replica_sets:
        replicate_ranks += [replicas[start::shard_size] for start in range(shard_size)]
        shard_ranks += [replicas[start : start + shard_size] for start in range(0, len(replicas), shard_size)]
    replicate_group = groups.split(replicate_ranks, groups.backends.get("dp"))
    shard_group = groups.split(shard_ranks, groups.backends.get("dp"))
    sizes = {"replicate": len(own) // shard_size, "shard": shard_size}
    return mesh_over([replicate_group, shard_group], own, sizes)


def mesh_over(groups: list[Any], ranks: list[int], sizes: Mapping[str, int]) -> DeviceMesh:
    """Build a DeviceMesh from existing process groups. This is not a collective call."""
    import torch

    try:
        from torch.distributed.device_mesh import DeviceMesh

        from_group = DeviceMesh.from_group
    except (ImportError, AttributeError):
        raise UsageError(
            f"A DeviceMesh needs torch 2.5 or newer, and this is {torch.__version__}: upgrade torch, or "
            "use the process groups of ezpz_nb.tp."
        ) from None
    kind = devices.get_torch_device_type()
    grid = torch.tensor(ranks, dtype=torch.int, device="cpu").reshape(*sizes.values())
    return from_group(groups, "cpu" if kind == "mps" else kind, grid, mesh_dim_names=tuple(sizes))


def _current_groups() -> _ParallelGroups | None:
    if _groups is None or not placement.has_group():
        return None
    import torch.distributed as dist

    return _groups if _groups.world is dist.group.WORLD else None


def _require_groups() -> _ParallelGroups:
    groups = _current_groups()
    if groups is None:
        raise UsageError("There are no parallel groups yet: call setup_torch() on every rank first.")
    return groups
