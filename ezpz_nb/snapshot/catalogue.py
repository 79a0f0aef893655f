"""Lists a rank's tensors by name, so that they can be read with no pickle and no cluster."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat import fsdp
from ezpz_nb.compat.spellings import COMPILED_MODULE, WRAPPED_MODULES
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.snapshot.objects import is_plain
from ezpz_nb.training.tensors import is_dtensor, is_instance, local

_DEEPEST = 5


@dataclass
class _Slice:
    """A rank's share of a flattened tensor."""

    piece: torch.Tensor
    whole: torch.Size
    at: int
    group: Any


_Slices = dict[int, dict[str, _Slice]]  # by a module's id, and a parameter's name in it


def list_tensors(
    values: Mapping[str, Any], storages: Mapping[int, tuple[int, Any]], objects: Iterable[Any]
) -> dict[str, Any]:
    """`objects` are all that the variables hold."""
    entries = {}
    slices: _Slices = {}
    for each in objects:
        if is_instance(each, "torch.distributed.fsdp", "FullyShardedDataParallel") and fsdp.is_wrapper_built(
            each
        ):
            for (module, name), share in fsdp.flat_shards(each).items():
                slices.setdefault(module, {})[name] = _Slice(*share, each.process_group)
    for variable, value in values.items():
        for name, tensor in _tensors(variable, value, _DEEPEST, set(), slices):
            piece = tensor.piece if isinstance(tensor, _Slice) else local(tensor)
            if is_plain(piece) and (stored := storages.get(storage_key(piece.untyped_storage()))):
                layout = {
                    "offset": piece.storage_offset(),
                    "shape": [*piece.shape],
                    "stride": [*piece.stride()],
                }
                entries[name] = {
                    "storage": stored[0],
                    "dtype": str(piece.dtype)[6:],
                    **layout,
                    **_place(tensor),
                }
    return entries


def _place(tensor: Any) -> dict[str, Any]:
    """Where a shard lies in its whole."""
    if isinstance(tensor, _Slice):
        team = dist.get_process_group_ranks(tensor.group)
        return {"whole": [*tensor.whole], "at": [tensor.at], "team": team, "flat": True}
    if not is_dtensor(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return {}
    team = tensor.device_mesh.mesh.flatten().tolist()
    return {"whole": [*tensor.shape], "at": [*tensor.__create_chunk_list__()[0].offsets], "team": team}


def _tensors(name: str, value: Any, depth: int, seen: set[int], slices: _Slices) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, (torch.Tensor, _Slice)):
        yield name, _partition(value) if hasattr(value, "ds_tensor") else value
    elif depth and id(value) not in seen and (inside := _inside(value, slices)):
        if not issubclass(kind, torch.nn.Module):  # a model is listed under each of its names
            seen.add(id(value))
        for key, each in inside:
            if type(each) not in (int, float, str):
                yield from _tensors(f"{name}.{key}", each, depth - 1, seen, slices)


def _partition(parameter: Any) -> _Slice:
    """Of ZeRO 3, which pads the last ranks' shares."""
    share, group = parameter.ds_tensor, parameter.ds_process_group or dist.group.WORLD
    at = dist.get_rank(group) * share.ds_numel
    return _Slice(share.detach()[: max(0, parameter.ds_numel - at)], parameter.ds_shape, at, group)


def _weights(module: Any, slices: _Slices) -> Iterator[tuple[str, Any]]:
    for path, part in module.named_modules(remove_duplicate=False):
        prefix = "".join(
            f"{name}." for name in path.split(".") if name and not name.endswith(WRAPPED_MODULES)
        )
        own = dict(chain(part.named_parameters("", False, False), part.named_buffers("", False, False)))
        own.update(slices.get(id(part), {}))
        yield from ((prefix + name, each) for name, each in own.items())


def _inside(value: Any, slices: _Slices) -> Any:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        module = getattr(value, COMPILED_MODULE, value)
        if kind.__name__ == "DeepSpeedEngine" or isinstance(
            module, torch.nn.parallel.DistributedDataParallel
        ):
            module = module.module
        return [*_weights(module, slices)]
    if issubclass(kind, torch.optim.Optimizer):
        parameters = [each for group in value.param_groups for each in group["params"]]
        return [(f"state.{index}", value.state.get(each)) for index, each in enumerate(parameters)]
    if issubclass(kind, dict):
        return [(key, each) for key, each in value.items() if type(key) in (int, str)]
    if issubclass(kind, (list, tuple)):
        return enumerate(value)
    if kind.__dictoffset__ and not issubclass(kind, (type, types.ModuleType, types.FunctionType)):
        return [(key, each) for key, each in vars(value).items() if not str(key).startswith("_")]
    return None
