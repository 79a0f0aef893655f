"""Splits a device's memory by kind, and finds the variables that hold most of it."""

from __future__ import annotations

import collections
import itertools
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ezpz_nb import frameworks
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.profile.tensors import census
from ezpz_nb.profile.tensors.kinds import GRADIENTS, OTHER, UNTRACKED, no_bytes
from ezpz_nb.state import walking

_MOST_SECONDS = 2.0  # for all variables
_MOST_ITEMS = 100_000  # of one container, and of one level of a variable
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)


class Variable(NamedTuple):
    name: str
    value: Any
    precedence: int  # memory that several variables hold counts for the one with the lowest


class Holder(NamedTuple):
    name: str
    description: str
    sizes: list[int]  # by kind


class Holdings:
    """It refers to no tensor once it has been made."""

    def __init__(self, device: torch.device, variables: Sequence[Variable], skip: Iterable[Any]) -> None:
        """The search passes over the objects in `skip`, through which it would reach every variable."""
        objects = census.live_objects()
        self._device = device
        self._unclaimed: dict[int, tuple[int, int]] = {}  # a kind and a size, by storage
        models = [census.modules_by_path(model) for model in census.outermost_modules(objects)]
        for use in census.all_uses(objects, models):
            for key, size in self._storages(use.tensor):
                kind, _ = self._unclaimed.get(key, (use.kind, 0))
                self._unclaimed[key] = (min(kind, use.kind), size)
        self.sizes = self._unclaimed_sizes()
        holders = list(self._holders(variables, set(map(id, skip))))
        rest = self._unclaimed_sizes()

        # Python knows a wrapper's buffers only if a dispatch mode has seen them, and then in no variable.
        adapters = filter(None, map(frameworks.model_of, objects))
        buffers = sum(adapter.gradient_buffer_bytes(device) for adapter in adapters)
        counted_already = min(buffers, rest[OTHER])
        rest[OTHER] -= counted_already
        self.sizes[OTHER] -= counted_already
        self.sizes[GRADIENTS] += buffers

        self.sizes[UNTRACKED] = max(0, (census.allocator_count(device) or 0) - sum(self.sizes))
        holders.append(Holder("(in no variable)", "", rest))
        self.holders = sorted(holders, key=lambda holder: -sum(holder.sizes))

    def _unclaimed_sizes(self) -> list[int]:
        sizes = no_bytes()
        for kind, size in self._unclaimed.values():
            sizes[kind] += size
        return sizes

    def _storages(self, tensor: torch.Tensor) -> list[tuple[int, int]]:
        storages = census.storages_of(tensor)
        return [(storage_key(each), each.nbytes()) for each in storages if each.device == self._device]

    def _holders(self, variables: Sequence[Variable], seen: set[int]) -> Iterator[Holder]:
        deadline = time.monotonic() + _MOST_SECONDS
        seen_nodes: set[Any] = set()
        for name, value, _ in sorted(variables, key=lambda each: (each.precedence, _order(each.value))):
            sizes = no_bytes()
            if self._device.type == "cpu" and type(value) is np.ndarray and id(value) not in seen:
                sizes[OTHER] = value.nbytes if value.base is None else 0
            for tensor in _tensors_in(value, seen, deadline):
                for use in census.uses_of_tensor(tensor, seen_nodes):
                    for key, _ in self._storages(use.tensor):
                        kind, size = self._unclaimed.pop(key, (OTHER, 0))
                        sizes[kind] += size
            if any(sizes):
                yield Holder(name, _describe(value), sizes)


def _order(value: Any) -> int:
    """An optimizer holds only its state, and a list of losses holds more than the latest of them."""
    for place, kind in enumerate((Optimizer, nn.Module)):
        if walking.is_a(value, kind):
            return place
    return 3 if walking.is_a(value, torch.Tensor) else 2


def _tensors_in(value: Any, seen: set[int], deadline: float) -> Iterator[torch.Tensor]:
    for level in walking.reachable(value, seen, _referents_of):
        yield from (each for each in level if walking.is_a(each, torch.Tensor))
        seen.update(map(id, level))
        if len(level) > _MOST_ITEMS or time.monotonic() > deadline:
            return


def _referents_of(kind: type) -> walking.Referents:
    if issubclass(kind, (torch.Tensor, *_CODE)):
        return walking.nothing
    if issubclass(kind, Optimizer):
        return _state_of
    if kind in (list, tuple, set, collections.deque):
        return lambda items: list(itertools.islice(items, _MOST_ITEMS))
    if kind is dict:
        return lambda items: list(itertools.islice(items.values(), _MOST_ITEMS))
    return None


def _state_of(optimizer: Optimizer) -> list[Any]:
    """An optimizer that wraps another has that one's state."""
    inner = [each for each in vars(optimizer).values() if walking.is_a(each, Optimizer)]
    return inner + [tensor for _, tensors in census.optimizer_state(optimizer) for tensor in tensors]


def _describe(value: Any) -> str:
    name = type(value).__name__
    if type(value) in (list, tuple, dict, collections.deque):
        return f"{name} of {len(value):,}"
    if type(value) is np.ndarray or (type(value) is torch.Tensor and not value.is_nested):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return name
