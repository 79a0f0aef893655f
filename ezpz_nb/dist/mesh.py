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

# Outermost first. Tensor parallelism talks most, so its ranks are neighbours.
DIMENSIONS = ("dp", "pp", "cp", "tp")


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

    def _stride(self, dimension: str) -> int:
        return math.prod(self.shape[DIMENSIONS.index(dimension) + 1 :])


@dataclass
class _Groups:
    layout: Layout
    backends: Mapping[str, str]
    timeout: timedelta
    world: Any
    by_dimension: dict[str, Any] = field(default_factory=dict)
    mesh: Any = None


_groups: _Groups | None = None


def build(layout: Layout, backends: Mapping[str, str], timeout: timedelta) -> None:
    """Collective: make the groups, unless the very same exist. `backends` is keyed by dimension."""
    global _groups
    import torch.distributed as dist

    present = _live()
    if present is not None and (present.layout, present.backends) == (layout, backends):
        return
    world_size, rank = dist.get_world_size(), dist.get_rank()
    groups = _Groups(layout, backends, timeout, dist.group.WORLD)
    alone: dict[str | None, Any] = {}
    for dimension in DIMENSIONS:
        size, backend = layout.size(dimension), backends.get(dimension)
        if size == world_size and backend in (None, dist.get_backend()):
            group = dist.group.WORLD
        elif size == 1:
            # Made here and not in a getter: torch names groups by counting them, on every rank alike.
            if backend not in alone:
                alone[backend] = dist.new_group([rank], timeout, backend, use_local_synchronization=True)
            group = alone[backend]
        else:
            firsts = [each for each in range(world_size) if layout.coordinate(dimension, each) == 0]
            members = [layout.peers(dimension, first) for first in firsts]
            group, _ = dist.new_subgroups_by_enumeration(members, timeout, backend)
        groups.by_dimension[dimension] = group
    _groups = groups


def ensure(timeout: timedelta) -> None:
    """Collective, unless the groups exist: make those of plain data parallelism."""
    if _live() is None:
        build(Layout.of(placement.current().world_size), {}, timeout)


def rebuild() -> None:
    """Collective: make the last layout's groups in a new default group."""
    if _groups is not None:
        build(_groups.layout, _groups.backends, _groups.timeout)


def forget() -> None:
    global _groups
    _groups = None


def exists() -> bool:
    return _live() is not None


def layout() -> Layout:
    """The present layout. Before set-up, every rank is data parallel."""
    groups = _live()
    return groups.layout if groups else Layout.of(placement.current().world_size)


def group(dimension: str) -> ProcessGroup:
    return _required().by_dimension[dimension]


def get_device_mesh() -> DeviceMesh:
    """The mesh, with the dimensions `dp`, `pp`, `cp` and `tp`. Slice it by name: `mesh["tp"]`."""
    groups = _required()
    if groups.mesh is None:
        groups.mesh = mesh_over(
            [groups.by_dimension[dimension] for dimension in DIMENSIONS],
            list(range(math.prod(groups.layout.shape))),
            dict(zip(DIMENSIONS, groups.layout.shape)),
        )
    return groups.mesh


def mesh_over(groups: list[Any], ranks: list[int], sizes: Mapping[str, int]) -> DeviceMesh:
    """A DeviceMesh over groups that exist, which takes no collective."""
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


def _live() -> _Groups | None:
    if _groups is None or not placement.has_group():
        return None
    import torch.distributed as dist

    return _groups if _groups.world is dist.group.WORLD else None


def _required() -> _Groups:
    groups = _live()
    if groups is None:
        raise UsageError("There are no parallel groups yet: call setup_torch() on every rank first.")
    return groups
