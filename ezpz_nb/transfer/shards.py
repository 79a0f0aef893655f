"""Where this rank's part of a tensor lies in the whole. torch is looked up, never imported."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.compat import fsdp, fsdp2
from ezpz_nb.compat.kinds import is_dtensor, is_kind
from ezpz_nb.protocol.inspection import Region


@dataclass(frozen=True, eq=False)
class Shard:
    local: Any
    shape: tuple[int, ...]  # of the whole
    start: tuple[int, ...] | None
    placement: str = ""  # empty for a plain tensor
    flat: bool = False
    team: tuple[int, ...] = ()
    is_split: bool = False  # other ranks have other parts

    def region(self) -> Region:
        return {"start": self.start, "size": tuple(self.local.shape), "flat": self.flat}


@dataclass(frozen=True, eq=False)
class Flattened:
    """A parameter that FullyShardedDataParallel has made a stretch of a flat one."""

    shard: Shard
    share: fsdp.Share

    def cut(self, values: Any) -> Shard | None:
        """Its part of a gradient or an optimizer's state."""
        own = self.share.cut(values)
        return None if own is None else replace(self.shard, local=own)


def is_flat_wrapper(value: Any) -> bool:
    return is_kind(value, "torch.distributed", "FullyShardedDataParallel")


def shard_of(tensor: Any) -> Shard:
    """For a Flattened, a DTensor, a parameter of ZeRO 3, or a plain tensor, which is its own whole."""
    if type(tensor) is Flattened:
        return tensor.shard
    if is_dtensor(tensor):
        return _of_dtensor(tensor)
    if is_partitioned(tensor):
        return partition(tensor, tensor.ds_tensor)
    return Shard(tensor, tuple(tensor.shape), (0,) * tensor.dim())


def is_partitioned(tensor: Any) -> bool:
    return vars(tensor).get("ds_tensor") is not None


def partition(parameter: Any, values: Any) -> Shard:
    """`values` are laid out as ZeRO 3's share of the parameter, which is padded on the last ranks."""
    dist = sys.modules["torch"].distributed
    group = parameter.ds_process_group or dist.group.WORLD
    start = min(dist.get_rank(group) * parameter.ds_tensor.ds_numel, parameter.ds_numel)
    own, team = values.detach()[: parameter.ds_numel - start], tuple(dist.get_process_group_ranks(group))
    return Shard(own, tuple(parameter.ds_shape), (start,), "Flat shard (ZeRO 3)", True, team, len(team) > 1)


def _of_dtensor(tensor: Any) -> Shard:
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
    mesh, shape, placements = tensor.device_mesh, tuple(tensor.shape), tensor.placements
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    text = ", ".join(
        f"{_spell(placement)} over {name}{'=' * bool(name)}{count}"
        for placement, name, count in zip(placements, names, mesh.shape)
    )
    region = locate(shape, placements, mesh.shape, mesh.get_coordinate())
    start = region[0] if region and region[1] == tuple(local.shape) else None
    is_split = any(not each.is_replicate() and count > 1 for each, count in zip(placements, mesh.shape))
    return Shard(local, shape, start, text, False, tuple(mesh.mesh.flatten().tolist()), is_split)


def _spell(placement: Any) -> str:
    if placement.is_partial():
        return f"Partial({placement.reduce_op})"
    return "Replicate" if placement.is_replicate() else f"Shard({placement.dim})"


def locate(shape: Any, placements: Any, counts: Any, coordinate: Any) -> tuple[tuple, tuple] | None:
    """Return the start and size of a DTensor's local part, if that is one block of the whole."""
    if coordinate is None or any(each.is_partial() for each in placements):
        return None
    start, size, parts = [0] * len(shape), list(shape), [1] * len(shape)
    splits = [split for split in zip(placements, counts, coordinate) if not split[0].is_replicate()]
    # FSDP2 over tensor parallelism comes first on the mesh, but splits what that has split already.
    for placement, count, index in sorted(splits, key=lambda split: getattr(split[0], "split_factor", 0)):
        dim = placement.dim
        if getattr(placement, "split_factor", parts[dim]) != parts[dim]:
            return None
        step = -(-size[dim] // count)
        begin = min(index * step, size[dim])
        start[dim], size[dim], parts[dim] = (
            start[dim] + begin,
            min(step, size[dim] - begin),
            parts[dim] * count,
        )
    return tuple(start), tuple(size)


class Layouts:
    """Knows the parameters whose own tensors do not show how they are sharded."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self.flattened: dict[int, dict[str, Flattened]] = {}  # by a module's id, and a name in it
        self.flat_parameters: set[int] = set()
        self.wrapped: set[int] = set()  # the modules that hold those
        self._behind: dict[int, tuple[Any, Any]] = {}  # each with its tensor, so that no other gets the id
        self._seen: dict[int, Any] = {}
        for value in values:
            self.add(value)

    def add(self, value: Any) -> None:
        if "torch.distributed.fsdp" not in sys.modules or not is_kind(value, "torch.nn", "Module"):
            return
        if id(value) in self._seen or "training" not in vars(value):  # its constructor has not run
            return
        self._seen[id(value)] = value
        if is_flat_wrapper(value) and fsdp.is_wrapper_built(value):
            self._add_wrapper(value)
        self._behind.update({id(pair[0]): pair for pair in fsdp2.gathered_parameters(value)})
        for child in sys.modules["torch"].nn.Module.children(value):
            self.add(child)

    def behind(self, tensor: Any) -> Any:
        """The Flattened or the DTensor for which a tensor stands, or else itself."""
        return self._behind.get(id(tensor), (tensor, tensor))[1]

    def in_place_of(self, value: Any) -> Any:
        """A parameter of FullyShardedDataParallel, or a dict of some, as that and not as a flat piece."""
        if type(value) is dict and any(type(self.behind(each)) is Flattened for each in value.values()):
            return {key: self.in_place_of(each) for key, each in value.items()}
        return self.behind(value) if type(self.behind(value)) is Flattened else value

    def _add_wrapper(self, wrapper: Any) -> None:
        dist, strategy = sys.modules["torch"].distributed, wrapper.sharding_strategy.name
        is_split = strategy != "NO_SHARD" and wrapper.world_size > 1
        team = dist.get_process_group_ranks(
            dist.group.WORLD if "HYBRID" in strategy else wrapper.process_group
        )
        placement = "Flat shard (FSDP1)" if is_split else "Replicate (FSDP1)"
        self.wrapped.add(id(wrapper.module))
        for share in fsdp.flat_shares(wrapper):
            shard = Shard(share.values, share.shape, (share.start,), placement, True, tuple(team), is_split)
            parameter = Flattened(shard, share)
            self.flat_parameters.add(id(share.flat))
            for module, name in share.places:
                self.flattened.setdefault(id(module), {})[name] = parameter
                for stand_in in (getattr(module, name, None), share.original):
                    if stand_in is not None:
                        self._behind[id(stand_in)] = (stand_in, parameter)
