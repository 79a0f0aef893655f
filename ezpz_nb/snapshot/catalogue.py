"""Lists a rank's tensors by name, so that they can be read with no pickle and no cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.frameworks import FlatParameter
from ezpz_nb.frameworks.parameters import join
from ezpz_nb.state import walking
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.tensors import dtype_name
from ezpz_nb.state.torch_objects import is_stored_as_view
from ezpz_nb.state.walking import is_a

_DEPTH = 5


def list_tensors(
    values: Mapping[str, Any], storages: Mapping[int, tuple[int, Any]], objects: Iterable[Any]
) -> dict[str, Any]:
    """`objects` are all that the variables hold. `storages` has each saved storage with its number."""
    entries = {}
    parameters = frameworks.Parameters(filter(frameworks.model_of, objects))
    for variable, value in values.items():
        # What cannot be listed, such as a nested or a lazy tensor, is in the variable's pickle all the same.
        with contextlib.suppress(Exception):
            for path, item in walking.walk(value, _Children(parameters), _DEPTH, (variable,)):
                if is_a(item, (torch.Tensor, FlatParameter)):
                    with contextlib.suppress(Exception):
                        if entry := _describe(frameworks.shard_of(item), storages):
                            entries[walking.dotted(path)] = entry
    return entries


def _describe(shard: Shard, storages: Mapping[int, tuple[int, Any]]) -> dict[str, Any] | None:
    local = shard.local.detach()
    if not is_stored_as_view(local) or storage_key(local.untyped_storage()) not in storages:
        return None
    number, _ = storages[storage_key(local.untyped_storage())]
    entry = {
        "storage": number,
        "dtype": dtype_name(local),
        "offset": local.storage_offset(),
        "shape": list(local.shape),
        "stride": list(local.stride()),
    }
    if shard.placement and shard.start is not None:
        entry.update(whole=list(shard.shape), at=list(shard.start), team=list(shard.ranks))
        if shard.flat:
            entry["flat"] = True
    return entry


class _Children:
    """For the walk through one variable."""

    def __init__(self, parameters: frameworks.Parameters) -> None:
        self._parameters = parameters
        self._seen: set[int] = set()

    def __call__(self, value: Any) -> list[tuple[Any, Any]]:
        if is_a(value, (torch.Tensor, FlatParameter)) or id(value) in self._seen:
            return []
        if is_a(value, torch.nn.Module):  # unlike other objects, a model is listed under each of its names
            return self._weights(value)
        if is_a(value, torch.optim.Optimizer):
            trained = [each for group in value.param_groups for each in group["params"]]
            children = [(f"state.{index}", value.state.get(each)) for index, each in enumerate(trained)]
        elif is_a(value, (dict, list, tuple)):
            children = walking.items_of(value)
        else:
            children = walking.public_attributes(value)
        if children:
            self._seen.add(id(value))
        return children

    def _weights(self, model: torch.nn.Module) -> list[tuple[Any, Any]]:
        found = []
        for path, module in frameworks.named_modules(model, with_repeats=True):
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            for name, tensor in (*self._parameters.of_module(module).items(), *buffers):
                found.append((join(path, name), tensor))
        return found
