"""Loads named tensors into parameters and optimizers, each of which may be sharded in its own way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.dist.devices import own_device
from ezpz_nb.frameworks.base import Slot
from ezpz_nb.snapshot import inventory, plain
from ezpz_nb.snapshot.named import SavedTensors, shape_of
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.torch_objects import is_lazy
from ezpz_nb.state.walking import is_a
from ezpz_nb.views import regions

_MOST_NAMES = 3
# These say how an optimizer computes its step, which is the set-up's choice for its devices.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable", "param_names")


class Refusal(Exception):
    """An object cannot take the state that was saved under its name. The text says why."""


def some_of(words: str, names: Sequence[str]) -> Iterator[str]:
    """Yield the words and the first few names, or nothing if there are none."""
    if names:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        yield f"{words} {', '.join(f'`{name}`' for name in names[:_MOST_NAMES])}{more}"


@dataclass
class Part:
    """What this rank needs of a saved tensor."""

    name: str
    rank: int  # whose index lists it
    block: regions.Block | None = None  # None for all of it
    flat: bool = False
    values: Any = None  # once it has been read


class Loader:
    def __init__(self, saved: SavedTensors, base: int, near: int) -> None:
        """Whole tensors come from the rank `base`. The search for this rank's shards begins at `near`."""
        self.saved, self.base, self.near = saved, base, near
        self._parts: list[Part] = []
        self._weights: dict[int, tuple[Any, Part]] = {}  # by the id of a tensor or a FlatParameter
        self._saved_names: dict[int, str] = {}  # likewise

    def entry(self, name: str, rank: int | None = None) -> dict[str, Any]:
        return self.saved.index(self.base if rank is None else rank)["tensors"][name]

    def name_parameters(self, weights: inventory.Weights, parts: Mapping[str, str | None]) -> None:
        """Note which saved tensor each of a model's stands for, whether or not the model is loaded."""
        for part, tensor in weights.tensors.items():
            if name := parts.get(part):
                self._saved_names.setdefault(id(tensor), name)

    def saved_name_of(self, tensor: Any) -> str | None:
        return self._saved_names.get(id(tensor))

    def saved_names(self) -> set[str | None]:
        return {None, *self._saved_names.values()}

    def is_planned(self, tensor: Any) -> bool:
        return id(tensor) in self._weights

    def check_fits(self, tensor: Any, name: str, label: str) -> None:
        entry = self.entry(name)
        label = f"`{label}`" if label else "it"
        if is_lazy(tensor):
            return
        shard = frameworks.shard_of(tensor)
        if shard.shape != shape_of(entry):
            now, then = regions.format_shape(shard.shape), regions.format_shape(shape_of(entry))
            raise Refusal(f"{label} has the shape {now}, and {then} in the snapshot")
        if shard.local.is_meta:
            raise Refusal(f"{label} is on the meta device: call to_empty(device=device) first")
        if shard.start is None or "placement" in entry:
            how = shard.placement if shard.start is None else entry["placement"]
            raise Refusal(f"{label} is placed as {how}, so a rank has no single block of it")
        if shard.local.is_floating_point() != getattr(torch, entry["dtype"]).is_floating_point:
            raise Refusal(f"{label} is {shard.local.dtype}, and torch.{entry['dtype']} in the snapshot")

    def plan_weight(self, tensor: Any, name: str, label: str) -> None:
        self.check_fits(tensor, name, label)
        if not self.is_planned(tensor):
            self._weights[id(tensor)] = (tensor, self.plan_part(name, self.base, _shard_unless_lazy(tensor)))

    def prefer(self, tensor: Any, name: str, rank: int) -> None:
        """If this weight is being loaded, take it from another saved tensor, which is more precise."""
        if self.is_planned(tensor):
            _, part = self._weights[id(tensor)]
            part.name, part.rank = name, rank

    def plan_part(self, name: str, rank: int, shard: Shard | None = None) -> Part:
        part = Part(name, rank)
        if shard:
            part.block, part.flat = regions.block(shard.region()), shard.flat
        self._parts.append(part)
        return part

    def plan_value(self, encoded: Any, rank: int | None = None, device: Any = None) -> Callable[[], Any]:
        """Return a function that makes the value, once its tensors have been read."""
        rank = self.base if rank is None else rank
        parts = {name: self.plan_part(name, rank) for name in plain.tensors_in(encoded)}

        def tensor(name: str) -> torch.Tensor:
            _, kind = self.saved.index(rank)["storages"][str(self.entry(name, rank)["storage"])]
            return parts[name].values.to("cpu" if kind == "cpu" else device or own_device())

        return lambda: plain.decode(encoded, tensor)

    def read(self) -> None:
        for part in self._parts:
            is_sharded = part.block is not None and "whole" in self.entry(part.name, part.rank)
            rank = self._nearest_with(part.name, part.rank) if is_sharded else part.rank
            part.values = self.saved.read(part.name, rank, part.block, part.flat)

    def _nearest_with(self, name: str, rank: int) -> int:
        is_near = self.near in self.entry(name, rank)["team"] and self.near in self.saved.ranks
        return self.near if is_near and name in self.saved.index(self.near)["tensors"] else rank

    def write_weights(self) -> None:
        for tensor, part in self._weights.values():
            if is_lazy(tensor):
                tensor.materialize(part.values.shape)
            frameworks.shard_of(tensor).local.detach().copy_(part.values)
            part.values = None
            trained = tensor.trained if is_a(tensor, frameworks.FlatParameter) else tensor
            if trained.requires_grad and trained.is_leaf:
                trained.grad = None  # it belongs to the weights that were there before


class OptimizerLoad:
    """Raises Refusal if the optimizer cannot take the saved state."""

    def __init__(self, loader: Loader, optimizer: inventory.Optimizer, saved_name: str) -> None:
        self._loader, self._optimizer, self._saved_name = loader, optimizer, saved_name
        self._record = record = loader.saved.index(loader.base)["optimizers"][saved_name]
        self._elementwise: list[tuple[Slot, str, Part]] = []  # state that has the shape of its parameter
        self._others: list[tuple[Slot, str, Callable[[], Any]]] = []
        self._masters: list[tuple[Slot, Part]] = []
        self._check()
        places = {slot["parameter"]: index for index, slot in enumerate(record["slots"])}
        for slot in optimizer.slots:
            self._plan(slot, places[loader.saved_name_of(slot.parameter)])

    def _check(self) -> None:
        optimizer, record = self._optimizer, self._record
        if optimizer.problem:
            raise Refusal(f"its state cannot be named, since {optimizer.problem}")
        kind = type(optimizer.inner).__name__
        if kind != record["class"]:
            raise Refusal(f"it was a {record['class']}, and is a {kind}")
        if "Adafactor" in kind and record["is_flat"] != any(slot.flat for slot in optimizer.slots):
            raise Refusal("Adafactor keeps other statistics for flattened parameters than for matrices")
        own = {self._loader.saved_name_of(slot.parameter): slot.group for slot in optimizer.slots}
        saved = {slot["parameter"]: slot["group"] for slot in record["slots"]}
        if None in own or None in saved:
            raise Refusal("it trains parameters that the snapshot does not have by name")
        problems = [
            *some_of("it did not train", [str(name) for name in own if name not in saved]),
            *some_of("it does not train", [name for name in saved if name not in own]),
            *some_of(
                "another group had", [name for name in saved if own.get(name, saved[name]) != saved[name]]
            ),
        ]
        if problems:
            raise Refusal("; ".join(problems))

    def _holder(self, index: int) -> tuple[int, dict[str, Any]]:
        """Find a rank that had state for a parameter."""
        loader = self._loader
        for rank in loader.saved.nearest_first(loader.near) if self._record["is_spread"] else ():
            slot = loader.saved.index(rank)["optimizers"][self._saved_name]["slots"][index]
            if slot["state"]:
                return rank, slot
        return loader.base, self._record["slots"][index]

    def _plan(self, slot: Slot, index: int) -> None:
        loader = self._loader
        rank, saved = self._holder(index)
        has_master = saved["master"] in loader.saved.index(rank)["tensors"]
        if has_master:
            loader.prefer(slot.parameter, saved["master"], rank)
        if slot.trained is None:
            return
        shard = slot.flat.shard if slot.flat else _shard_unless_lazy(slot.trained)
        if slot.is_master_copy and loader.is_planned(slot.parameter):
            source = (saved["master"], rank) if has_master else (saved["parameter"], loader.base)
            self._masters.append((slot, loader.plan_part(*source, shard)))
        for key, encoded in (saved["state"] or {}).items():
            entries = [loader.entry(name, rank) for name in plain.tensors_in(encoded)]
            is_tensor = type(encoded) is dict and "tensor" in encoded
            shapes = [shape_of(entry) for entry in entries]
            is_placed = not any("placement" in entry for entry in entries)
            if shard and is_tensor and is_placed and key != "step" and shapes == [shard.shape]:
                self._elementwise.append((slot, key, loader.plan_part(encoded["tensor"], rank, shard)))
            elif is_placed and not (shard and shard.placement and any(shapes)):
                self._others.append((slot, key, loader.plan_value(encoded, rank, slot.trained.device)))
            else:
                raise Refusal(f"its `{key}` has another shape than its parameter, so it cannot be sharded")

    def write(self) -> None:
        optimizer = self._optimizer
        state = optimizer.inner.state
        for slot in optimizer.slots:
            state.pop(slot.trained, None)
        for slot, key, part in self._elementwise:
            assert slot.trained is not None
            own = state[slot.trained]
            if key not in own:
                own[key] = torch.zeros_like(slot.trained, dtype=self._dtype(slot, part), requires_grad=False)
            shard = slot.flat.cut(own[key]) if slot.flat else frameworks.shard_of(own[key])
            assert shard
            shard.local.copy_(part.values)
            part.values = None
        for slot, key, make in self._others:
            assert slot.trained is not None
            value, group = make(), optimizer.item.param_groups[slot.group]
            if key == "step" and is_a(value, torch.Tensor):  # torch has it on the device only for these
                value = value.to(
                    slot.trained.device if group.get("fused") or group.get("capturable") else "cpu"
                )
            elif is_a(value, torch.Tensor) and value.dim():
                value = value.to(slot.trained.device)
            state[slot.trained][key] = value
        for slot, part in self._masters:
            assert slot.flat
            slot.flat.shard.local.detach().copy_(part.values)
        for groups in (optimizer.item.param_groups, optimizer.inner.param_groups):
            for group, settings in zip(groups, self._record["groups"]):
                _set_settings(group, settings)

    def _dtype(self, slot: Slot, part: Part) -> torch.dtype:
        """State that had the precision of its parameter gets that of the new one, as in torch."""
        saved = self._loader.entry(self._loader.saved_name_of(slot.parameter) or "")
        had_parameters_dtype = part.values.dtype in (getattr(torch, saved["dtype"]), torch.float32)
        return slot.trained.dtype if had_parameters_dtype and slot.trained is not None else part.values.dtype


def _shard_unless_lazy(tensor: Any) -> Shard | None:
    return None if is_lazy(tensor) else frameworks.shard_of(tensor)


def _set_settings(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, encoded in settings.items():
        if is_a(group.get(key), torch.Tensor):
            group[key].fill_(encoded)
        elif key not in _IMPLEMENTATION:
            group[key] = plain.decode(encoded)
