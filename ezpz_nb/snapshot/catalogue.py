"""Lists a rank's training state by name, so that it can be read with no pickle and loaded into new objects.

The tensors point at the storages that the pickles use. One that no pickle has gets its storage added.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.frameworks.base import Slot
from ezpz_nb.frameworks.parameters import join
from ezpz_nb.recovery import records
from ezpz_nb.snapshot import inventory, paths, plain
from ezpz_nb.snapshot.inventory import Inventory
from ezpz_nb.snapshot.paths import Path
from ezpz_nb.state import torch_objects
from ezpz_nb.state.digests import digest_text
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.tensors import dtype_name
from ezpz_nb.state.walking import is_a

_MOST_PLAIN_ITEMS = 1000  # in a variable that training has not changed

Storages = dict[int, tuple[int, Any]]  # each with its number, by its key


class Catalogue:
    def __init__(self, found: Inventory, storages: Storages) -> None:
        """`storages` are those of the pickles. Others are added to them."""
        self._storages = storages
        self._numbers = itertools.count(1 + max((number for number, _ in storages.values()), default=-1))
        self._found = found
        self._first_names: dict[int, str] = {}  # of the tensors among the weights, by id
        self._trained = {id(slot.parameter) for each in found.optimizers for slot in each.slots}
        self._compared: dict[str, tuple[Any, list[str]]] = {}  # a description and tensors, by name
        self.tensors: dict[str, dict[str, Any]] = {}
        self.index: dict[str, Any] = {"tensors": self.tensors, "aliases": {}, "plain": {}, "trained": []}
        self.index["weights"] = self._by_name(found.weights, self._weights, has_tensors=True)
        self.index["optimizers"] = self._by_name(found.optimizers, self._optimizer, has_tensors=True)
        self.index["stateful"] = self._by_name(found.stateful, self._stateful)
        for name, tensor in found.tensors.items():
            if name not in self.tensors:
                self._add(name, tensor)

    def add_plain(self, variables: Mapping[str, Any], places: Mapping[str, Any]) -> None:
        """`places` has the small plain values inside the variables, by their dotted names."""
        for name, value in {**places, **variables}.items():
            with contextlib.suppress(plain.NotPlain):
                self.index["plain"][name] = plain.encode(value, most_items=_MOST_PLAIN_ITEMS)

    def add_trained(self, variables: Mapping[str, Any], trained: Mapping[Path, bool]) -> None:
        """Add the values that training has changed. They can have any size, and hold tensors."""
        added: set[Path] = set()
        for path in sorted(trained, key=lambda path: (len(path), paths.dotted(path))):
            _, *holders = chain = paths.follow(variables, path)
            is_inside_added = any(path[:length] in added for length in range(1, len(path)))
            if len(chain) <= len(path) or is_inside_added or not all(map(_holds_users_values, holders[:-1])):
                continue
            name = paths.dotted(path)
            with contextlib.suppress(plain.NotPlain):
                encoded, tensors = self._encode(name, chain[-1])
                self.index["trained"].append([path, encoded, trained[path]])
                self._compared[f"value {name}"] = (encoded, tensors)
                added.add(path)

    def digests(
        self, hash_of_storage: Mapping[int, str], is_replica: Callable[[Any], bool]
    ) -> dict[str, str]:
        """Return what the kernel compares, to tell which models and values are not equal on all ranks."""

        def bytes_of(name: str) -> Any:
            entry = self.tensors[name]
            return None if "whole" in entry else (hash_of_storage[entry["storage"]], entry["offset"])

        compared = dict(self._compared)
        for weights in self._found.weights:
            if weights.name in self.index["weights"] and is_replica(weights.item):
                # Their bytes are not compared, since a fault may have left them a step apart.
                compared[f"weights {weights.name}"] = ("replicas", [])
        return {
            key: digest_text(json.dumps([description, *map(bytes_of, tensors)]))
            for key, (description, tensors) in compared.items()
        }

    def _by_name(self, held: Iterable[Any], describe: Callable[[Any], Any], has_tensors: bool = False) -> Any:
        described = {}
        for each in held:
            try:
                record = describe(each)
            except Exception as error:  # the user's state_dict() runs here
                record = {"problem": str(error) or "it holds more than plain values and tensors"}
            counts = records.counts_of(each.item)
            kind = type(getattr(each, "inner", each.item)).__name__
            described[each.name] = {"names": each.names, "class": kind, "counts": counts, **record}
            if has_tensors:
                self.index["aliases"].update(dict.fromkeys(each.names[1:], each.name))
        return described

    def _weights(self, weights: inventory.Weights) -> dict[str, Any]:
        parts = {}  # the first name of each, which may be in another model
        compared = []
        for part, tensor in weights.tensors.items():
            name = join(weights.name, part) if part else weights.name
            is_stored = self._add(name, tensor)
            if part not in weights.caches:
                parts[part] = self._first_names.setdefault(id(tensor), name) if is_stored else None
            if is_stored and getattr(tensor, "requires_grad", True):  # each rank has its own buffers
                compared.append(name)
        is_sharded = any("whole" in self.tensors[name] for name in compared)
        stages = sorted(set(self._found.stages))
        self._compared[f"weights {weights.name}"] = ([list(parts), stages], [] if is_sharded else compared)
        return {"parts": parts, "is_trained": not self._trained.isdisjoint(map(id, weights.tensors.values()))}

    def _optimizer(self, optimizer: inventory.Optimizer) -> dict[str, Any]:
        if optimizer.problem:
            self._add_unnamed_state(optimizer)
            return {"problem": optimizer.problem}
        slots, problems = [], []
        for index, slot in enumerate(optimizer.slots):
            state: Any = {}
            for key, value in optimizer.inner.state.get(slot.trained, {}).items():
                try:
                    state[key] = self._state(f"{optimizer.name}.state.{index}.{key}", slot, value)
                except plain.NotPlain:
                    problems.append(f"its `{key}` cannot be stored by name")
            master = f"{optimizer.name}.master.{index}" if slot.is_master_copy else None
            if master and slot.flat:
                self._add(master, slot.flat)
            parameter = self._first_names.get(id(slot.parameter))
            if slot.flat and not slot.flat.shard.local.numel():
                state = None  # an empty slice gets no gradient, so its count of steps may be behind
            slots.append({"parameter": parameter, "group": slot.group, "state": state, "master": master})
        groups = [_plain_items(group) for group in optimizer.item.param_groups]
        is_flat = any(slot.flat for slot in optimizer.slots)
        # Other ranks then have the state of other parameters.
        is_spread = is_flat or optimizer.item is not optimizer.inner
        record = {"slots": slots, "groups": groups, "is_flat": is_flat, "is_spread": is_spread}
        return {**record, "problem": problems[0]} if problems else record

    def _add_unnamed_state(self, optimizer: inventory.Optimizer) -> None:
        for index, state in enumerate(getattr(optimizer.inner, "state", {}).values()):
            for key, value in state.items():
                if is_a(value, torch.Tensor):
                    self._add(f"{optimizer.name}.state.{index}.{key}", value)

    def _state(self, name: str, slot: Slot, value: Any) -> Any:
        if not is_a(value, torch.Tensor):
            encoded, tensors = self._encode(name, value)
            if tensors and slot.flat:
                raise plain.NotPlain
            return encoded
        shard = slot.flat.cut(value) if slot.flat and value.dim() else frameworks.shard_of(value)
        if shard is None or not self._add(name, shard):
            raise plain.NotPlain
        return {"tensor": name}

    def _stateful(self, stateful: inventory.Stateful) -> dict[str, Any]:
        state = stateful.get()
        if stateful.is_scheduler:
            # What is not plain in it, such as a function, was given to its constructor.
            return {
                "settings": {
                    key: self._encode(f"{stateful.name}.{key}", each)[0]
                    for key, each in state.items()
                    if not _has_code(each)
                }
            }
        return {"state": self._encode(stateful.name, state)[0]}

    def _encode(self, name: str, value: Any) -> tuple[Any, list[str]]:
        """Return the value as JSON, and the names that its tensors have got."""
        tensors: list[str] = []

        def name_tensor(tensor: Any) -> str:
            tensors.append(f"{name}#{len(tensors)}")
            is_weight = id(self._found.parameters.behind(tensor)) in self._first_names
            if is_weight or not torch_objects.is_leaf(tensor) or not self._add(tensors[-1], tensor):
                raise plain.NotPlain
            self.tensors[tensors[-1]]["unlisted"] = True
            return tensors[-1]

        return plain.encode(value, name_tensor), tensors

    def _add(self, name: str, tensor: Any) -> bool:
        """Return False for what has no plain bytes, such as a lazy or a sparse tensor."""
        try:
            shard = tensor if is_a(tensor, Shard) else frameworks.shard_of(tensor)
            local = shard.local.detach()
            if is_a(shard.local, torch.nn.Parameter) and not hasattr(local, "__tensor_flatten__"):
                local = local.as_subclass(torch.Tensor)
            if not torch_objects.is_stored_as_view(local):
                return False
            storage = local.untyped_storage()
        except Exception:
            return False
        if storage_key(storage) not in self._storages:
            self._storages[storage_key(storage)] = (next(self._numbers), storage)
        entry = {
            "storage": self._storages[storage_key(storage)][0],
            "dtype": dtype_name(local),
            "offset": local.storage_offset(),
            "shape": list(local.shape),
            "stride": list(local.stride()),
        }
        if shard.placement and shard.start is not None:
            entry.update(whole=list(shard.shape), at=list(shard.start), team=list(shard.ranks))
            if shard.flat:
                entry["flat"] = True
        elif shard.placement:
            entry["placement"] = shard.placement  # it is no single block of the whole
        self.tensors[name] = entry
        return True


def _plain_items(group: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key, value in group.items():
        with contextlib.suppress(plain.NotPlain):
            is_number = is_a(value, torch.Tensor) and value.numel() == 1  # a learning rate may be a tensor
            if key != "params":
                found[key] = plain.encode(value.item() if is_number else value)
    return found


def _has_code(value: Any) -> bool:
    try:
        plain.encode(value, lambda tensor: "")
    except plain.NotPlain:
        return True
    return False


def _holds_users_values(holder: Any) -> bool:
    """What a library keeps in its own objects is not loaded piecemeal, unless it calls that its state."""
    kind = type(holder)
    if issubclass(kind, (dict, *paths.SEQUENCES, torch.nn.Module, types.FunctionType)):
        return True
    is_namespace = kind.__name__ in ("SimpleNamespace", "Namespace")
    has_state = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return is_namespace or has_state or paths.is_users_object(holder)
