"""DTensors and their device meshes, on which tensor parallelism and FSDP2 are built."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist.devices import own_device
from ezpz_nb.frameworks.base import NO_RANKS, Adapter, RankSet, TensorAdapter
from ezpz_nb.frameworks.lookup import register
from ezpz_nb.state.pickling import Call
from ezpz_nb.state.shards import Shard

_ranks_by_mesh: weakref.WeakKeyDictionary[Any, RankSet] = weakref.WeakKeyDictionary()
_replicas_by_mesh: weakref.WeakKeyDictionary[Any, dict[Any, RankSet]] = weakref.WeakKeyDictionary()


@register
class DTensor(TensorAdapter):
    hook_packages = ("torch.distributed",)  # parallelize_module converts a module's inputs and outputs

    @classmethod
    def recognizes(cls, tensor: torch.Tensor) -> bool:
        return is_dtensor(tensor)

    def shard_ranks(self) -> RankSet:
        mesh = self.item.device_mesh
        ranks = _ranks_by_mesh.get(mesh)
        if ranks is None:
            ranks = _ranks_by_mesh[mesh] = frozenset(mesh.mesh.flatten().tolist())
        return ranks

    def replica_ranks(self) -> RankSet:
        mesh, coordinate = self.item.device_mesh, self.item.device_mesh.get_coordinate()
        if coordinate is None:
            return NO_RANKS
        is_replicated = tuple(each.is_replicate() for each in self.item.placements)
        known = _replicas_by_mesh.setdefault(mesh, {})
        if is_replicated not in known:
            known[is_replicated] = _replicas(mesh.mesh, coordinate, is_replicated)
        return known[is_replicated]

    def shard(self) -> Shard:
        with torch.no_grad():
            local = self.item.to_local()
        mesh, shape, placements = self.item.device_mesh, tuple(self.item.shape), self.item.placements
        block = locate(shape, placements, mesh.shape, mesh.get_coordinate())
        start = block[0] if block and block[1] == tuple(local.shape) else None
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        return Shard(
            local,
            shape,
            start,
            placement=", ".join(map(_describe, placements, names, mesh.shape)),
            ranks=tuple(sorted(self.shard_ranks())),
            is_split=any(
                not each.is_replicate() and count > 1 for each, count in zip(placements, mesh.shape)
            ),
        )


def _replicas(grid: torch.Tensor, coordinate: Sequence[int], is_replicated: Sequence[bool]) -> RankSet:
    # A replica's process groups are found by adding a number to the members of this rank's. That takes
    # ranks that are evenly spaced in each dimension, as they are in every mesh from `init_device_mesh`.
    if any(len(grid.diff(dim=dim).unique()) > 1 for dim in range(grid.dim())):
        return NO_RANKS
    place = tuple(slice(None) if is_free else index for is_free, index in zip(is_replicated, coordinate))
    return frozenset(grid[place].flatten().tolist())


def _describe(placement: Any, dimension_name: str, count: int) -> str:
    over = f"{dimension_name}={count}" if dimension_name else str(count)
    if placement.is_partial():
        return f"Partial({placement.reduce_op}) over {over}"
    if placement.is_replicate():
        return f"Replicate over {over}"
    return f"Shard({placement.dim}) over {over}"


def locate(
    shape: Sequence[int], placements: Any, mesh_shape: Sequence[int], coordinate: Any
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the start and the size of a DTensor's local part, if that is one block of the whole."""
    if coordinate is None or any(each.is_partial() for each in placements):
        return None
    start, size = [0] * len(shape), list(shape)
    pieces = [1] * len(shape)  # into how many each dimension has been split so far
    splits = [split for split in zip(placements, mesh_shape, coordinate) if not split[0].is_replicate()]
    # FSDP2 comes before tensor parallelism on the mesh, but splits what that has split already. Its
    # placement then has a split_factor, and is applied last.
    splits.sort(key=lambda split: getattr(split[0], "split_factor", 0))
    for placement, count, index in splits:
        dim = placement.dim
        if getattr(placement, "split_factor", pieces[dim]) != pieces[dim]:
            return None
        piece_size = (size[dim] + count - 1) // count
        offset = min(index * piece_size, size[dim])
        start[dim] += offset
        size[dim] = min(piece_size, size[dim] - offset)
        pieces[dim] *= count
    return tuple(start), tuple(size)


@register
class DeviceMesh(Adapter):
    package = "torch.distributed.device_mesh"
    class_name = "DeviceMesh"

    def reduce(self) -> Any:
        """A mesh knows its process groups by name, and their names differ in a new process."""
        make, arguments, attributes, *_ = self.item.__reduce_ex__(5)
        state = {}
        for name, value in attributes.items():
            if name.endswith("device_type") and value != "cpu":  # it may be restored on another device
                state[name] = Call(getattr, Call(own_device), "type")
            elif not name.endswith("hash"):  # each process hashes text differently
                state[name] = _with_future_names(value) if "dim_group" in name else value
        return make, arguments, state

    def move_to_this_rank(self, saved_on: int) -> None:
        mesh, rank = self.item, dist.get_rank()
        attributes = vars(mesh)
        # Before torch 2.10, a slice of a mesh lists the ranks of the one row that its rank is in.
        if "mesh" in attributes and rank not in mesh.mesh:
            mesh.mesh = mesh.mesh + (rank - saved_on)
        for name in attributes:
            if name.lstrip("_") == "rank":
                attributes[name] = rank
            elif name.endswith("flatten_mesh_list"):
                attributes[name] = tuple(mesh.mesh.flatten().tolist())
            elif name.endswith("coordinate_on_dim") and attributes[name] is not None:
                attributes[name] = type(attributes[name])((mesh.mesh == rank).nonzero()[0].tolist())
            elif name.endswith("hash"):
                attributes[name] = None


def _with_future_names(value: Any) -> Any:
    """Replace the name of each process group with what unpickles as the name that it has by then."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_with_future_names, value))
    for group in c10d.groups().values():
        if group.group_name == value:
            return Call(getattr, group, "group_name")
    return value


def ranks_along(tensor: Any, skipped_dimensions: int) -> RankSet:
    """Return the ranks of a DTensor's mesh that have this rank's place in its first so many dimensions."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return NO_RANKS
    return frozenset(tensor.device_mesh.mesh[tuple(coordinate[:skipped_dimensions])].flatten().tolist())
