"""Knows the live objects that hold training state, and with which ranks each is trained.

Objects are noted as they are made, because finding them with the garbage collector takes most of a second.
"""

from __future__ import annotations

import time
import traceback
import weakref
import zlib
from collections import Counter
from typing import Any, TypeVar

import torch

from ezpz_nb import frameworks
from ezpz_nb.frameworks import RankSet
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.parts import Part
from ezpz_nb.state.checksums import digest_state

Kind = TypeVar("Kind", bound=Part)
Item = TypeVar("Item")


def call_site() -> str:
    """Return a digest of the calls that led here, which is the same on ranks that run the same code."""
    calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    return f"{zlib.crc32(repr(calls).encode()):x}"


class Registry:
    def __init__(self) -> None:
        self.on = False  # only the ranks of a notebook recover from faults
        self.cell = 0  # the one that is running
        # Of the optimizers that have stepped in the latest cell, the one that began to step earliest.
        self.main_optimizer: Part | None = None
        # Oldest first. The key is the object's id, and whether the part is one for `keep_in_sync`.
        self._parts: dict[tuple[int, bool], Part] = {}
        self._made: Counter[tuple[int, str]] = Counter()

    def add(self, item: Any, kind: type[Kind], place: str) -> Kind:
        """`place` is what the object has in common with the same object on other ranks."""
        key = (id(item), kind is parts.Synced)
        part = kind(item, f"{type(item).__name__}:{self.cell}:{place}", self.cell)
        self._parts.pop(key, None)
        self._parts[key] = part
        if hasattr(item, "__weakref__"):
            weakref.finalize(item, self._parts.pop, key, None).atexit = False
        return part

    def numbered(self, place: str) -> str:
        """Tell apart the objects that a cell makes in one place, by their order."""
        self._made[self.cell, place] += 1
        return f"{place}:{self._made[self.cell, place]}"

    def keep_in_sync(self, state: Any) -> None:
        if not self.find(state, is_synced=True):
            part = self.add(state, parts.Synced, self.numbered(call_site()))
            part.baseline = digest_state(state.state_dict())

    def note_unwrapped(self, wrapper: Any) -> None:
        """The module inside stays a replica until the next cell, in case this one ends in a fault."""
        part = self.find(wrapper)
        if isinstance(part, parts.Replica):
            del self._parts[id(wrapper), False]
            part.adapter.retire()  # a traceback may keep the wrapper alive
            unwrapped = parts.UnwrappedReplica(part)
            self._parts[id(unwrapped), False] = unwrapped

    def find(self, item: Any, is_synced: bool = False) -> Any:
        return self._parts.get((id(item), is_synced))

    def living(self, kind: type[Kind]) -> list[Kind]:
        """Return the parts of a kind, oldest first."""
        found = [part for part in list(self._parts.values()) if isinstance(part, kind)]
        return [part for part in found if part.item is not None and part.is_built()]

    def models(self) -> list[parts.Model | parts.ModelWithOptimizer]:
        return [*self.living(parts.Model), *self.living(parts.ModelWithOptimizer)]

    def begin_cell(self, cell: int) -> None:
        self.cell = cell
        self.main_optimizer = None
        for key, part in list(self._parts.items()):
            part.begin_cell()
            if isinstance(part, parts.UnwrappedReplica):
                self._parts.pop(key, None)

    def note_update(self, optimizer: Part) -> None:
        optimizer.first_update_time = min(optimizer.first_update_time, time.monotonic())
        if self.main_optimizer is None or optimizer.first_update_time < self.main_optimizer.first_update_time:
            self.main_optimizer = optimizer

    def updates_of(self, item: Any) -> int:
        part = self.find(item)
        return part.outermost.updates if part else 0

    def optimizer_of(self, module: torch.nn.Module) -> Part | None:
        """Find the optimizer that has trained a module most in this cell, or else its newest."""
        own = set(map(id, module.parameters()))
        found = [
            each for each in self.living(parts.Optimizer) if not own.isdisjoint(map(id, each.parameters()))
        ]
        return max(reversed(found), key=lambda each: each.updates_in_cell, default=None)

    def models_of(self, optimizer: parts.Optimizer) -> list[parts.Model]:
        own = set(map(id, optimizer.parameters()))
        return [
            model for model in self.living(parts.Model) if not own.isdisjoint(map(id, model.parameters()))
        ]

    def ranks_of(self, optimizer: parts.Optimizer) -> tuple[RankSet, bool]:
        """Return the ranks that step together with this one, and whether they hold shards and not replicas.

        There are no ranks if nothing is known to tie the optimizer to others.
        """
        if optimizer.steps_with_all_ranks:
            return frameworks.all_ranks(), True
        parameters, models = optimizer.parameters(), self.models_of(optimizer)
        sharded_over = frameworks.shard_ranks(parameters)
        if (adapter := frameworks.optimizer_of(optimizer.item)) and adapter.shards_state():
            sharded_over.add(adapter.state_ranks())
        groups = sharded_over | {model.adapter.ranks() for model in models}
        if not groups:
            return frozenset(), False

        replicated = {
            id(each) for model in models if isinstance(model, parts.Replica) for each in model.parameters()
        }
        holds_a_replica = (
            not sharded_over
            and len(groups) == 1
            and all(isinstance(model, parts.Replica) for model in models)
            and all(id(each) in replicated for each in parameters if each.requires_grad)
        )
        widest = max(groups, key=len)
        if not all(group <= widest for group in groups):
            # Groups that cross, as the dimensions of a mesh do, tie this rank to ranks that are in neither.
            widest = frameworks.all_ranks()
        return widest, not holds_a_replica


registry = Registry()


def keep_in_sync(state: Item) -> Item:
    """Have an object of your own put back in step after a fault, and return it.

    It must have `state_dict` and `load_state_dict`, and be equal on all ranks. If a failed cell leaves it
    different, it is copied from the rank that got furthest. In a script this does nothing.
    """
    if not all(callable(getattr(state, name, None)) for name in ("state_dict", "load_state_dict")):
        raise UsageError(
            f"keep_in_sync needs an object with state_dict() and load_state_dict(), not a "
            f"{type(state).__name__}: put the value into a small class that has both."
        )
    if isinstance(state, torch.nn.Module) and _lacks_parameters(state):
        raise UsageError(
            "keep_in_sync is for what every rank has a whole copy of, and this module is sharded. "
            "Its shards take each step together without it."
        )
    if registry.on:
        registry.keep_in_sync(state)
    return state


def _lacks_parameters(module: torch.nn.Module) -> bool:
    parameters = [each for each in module.parameters() if each.numel()]
    return frameworks.is_sharded(module) or not all(map(frameworks.is_whole, parameters))
