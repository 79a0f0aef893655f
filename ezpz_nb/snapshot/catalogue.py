"""Lists a rank's tensors by name, so that they can be read with no pickle and no cluster."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from ezpz_nb.compat.spellings import COMPILED_MODULE
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.snapshot.objects import is_plain
from ezpz_nb.training.tensors import is_dtensor, local

_DEEPEST = 5


def list_tensors(values: Mapping[str, Any], storages: Mapping[int, tuple[int, Any]]) -> dict[str, Any]:
    entries = {}
    for variable, value in values.items():
        for name, tensor in _tensors(variable, value, _DEEPEST, set()):
            piece = local(tensor)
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
    if not is_dtensor(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return {}
    team = tensor.device_mesh.mesh.flatten().tolist()
    return {"whole": [*tensor.shape], "at": [*tensor.__create_chunk_list__()[0].offsets], "team": team}


def _tensors(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield name, value
    elif depth and id(value) not in seen and (inside := _inside(value)):
        seen.add(id(value))
        for key, each in inside:
            if type(each) not in (int, float, str):
                yield from _tensors(f"{name}.{key}", each, depth - 1, seen)


def _inside(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        module = getattr(value, COMPILED_MODULE, value)
        if kind.__name__ == "DeepSpeedEngine" or isinstance(
            module, torch.nn.parallel.DistributedDataParallel
        ):
            module = module.module
        named = chain(
            module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
        )
        return [(key.replace(f"{COMPILED_MODULE}.", ""), each) for key, each in named]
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
