"""Lists a rank's tensors by name, so that they can be read with no pickle and no cluster."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from ezpz_nb.compat.spellings import COMPILED_MODULE, WRAPPED_MODULES
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.snapshot.objects import is_plain
from ezpz_nb.transfer.shards import Flattened, Layouts, Shard, is_flat_wrapper, shard_of

_DEEPEST = 5


def list_tensors(
    values: Mapping[str, Any], storages: Mapping[int, tuple[int, Any]], objects: Iterable[Any]
) -> dict[str, Any]:
    """`objects` are all that the variables hold."""
    entries = {}
    layouts = Layouts(filter(is_flat_wrapper, objects))
    for variable, value in values.items():
        # What cannot be listed, such as a nested or a lazy tensor, is in the variable's pickle all the same.
        with contextlib.suppress(Exception):
            for name, tensor in _tensors(variable, value, _DEEPEST, set(), layouts):
                with contextlib.suppress(Exception):
                    if entry := _describe(shard_of(tensor), storages):
                        entries[name] = entry
    return entries


def _describe(shard: Shard, storages: Mapping[int, tuple[int, Any]]) -> dict[str, Any] | None:
    piece = shard.local.detach()
    if not (is_plain(piece) and (stored := storages.get(storage_key(piece.untyped_storage())))):
        return None
    return {
        "storage": stored[0],
        "dtype": str(piece.dtype)[6:],
        "offset": piece.storage_offset(),
        "shape": [*piece.shape],
        "stride": [*piece.stride()],
        **_place(shard),
    }


def _place(shard: Shard) -> dict[str, Any]:
    """Where a shard lies in its whole."""
    if not shard.placement or shard.start is None:
        return {}
    place = {"whole": [*shard.shape], "at": [*shard.start], "team": [*shard.team]}
    return {**place, "flat": True} if shard.flat else place


def _tensors(
    name: str, value: Any, depth: int, seen: set[int], layouts: Layouts
) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, (torch.Tensor, Flattened)):
        yield name, value
    elif depth and id(value) not in seen and (inside := _inside(value, layouts)):
        if not issubclass(kind, torch.nn.Module):  # a model is listed under each of its names
            seen.add(id(value))
        for key, each in inside:
            if type(each) not in (int, float, str):
                yield from _tensors(f"{name}.{key}", each, depth - 1, seen, layouts)


def _weights(module: Any, layouts: Layouts) -> Iterator[tuple[str, Any]]:
    for path, part in module.named_modules(remove_duplicate=False):
        prefix = "".join(
            f"{name}." for name in path.split(".") if name and not name.endswith(WRAPPED_MODULES)
        )
        own = dict(chain(part.named_parameters("", False, False), part.named_buffers("", False, False)))
        own.update(layouts.flattened.get(id(part), {}))
        yield from ((prefix + name, each) for name, each in own.items())


def _inside(value: Any, layouts: Layouts) -> Any:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        module = getattr(value, COMPILED_MODULE, value)
        if kind.__name__ == "DeepSpeedEngine" or isinstance(
            module, torch.nn.parallel.DistributedDataParallel
        ):
            module = module.module
        return [*_weights(module, layouts)]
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
