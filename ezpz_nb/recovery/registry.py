"""Knows the live objects that hold training state, and who they belong with.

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

from ezpz_nb.compat import ddp
from ezpz_nb.compat.kinds import is_fsdp
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.parts import Part, Team
from ezpz_nb.recovery.state import digest
from ezpz_nb.recovery.tensors import is_instance, is_whole

Kind = TypeVar("Kind", bound=Part)
Item = TypeVar("Item")


def call_site() -> str:
    """A digest of the calls that led here, which is the same on ranks that run the same code."""
    calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    return f"{zlib.crc32(repr(calls).encode()):x}"


class Registry:
    def __init__(self) -> None:
        self.on = False  # only ranks of a notebook have faults to recover from
        self.cell = 0  # that is running
        self.senior: Part | None = None  # of the optimizers in the latest cell, the first that ever updated
        self._parts: dict[tuple[int, bool], Part] = {}  # oldest first
        self._made: Counter[tuple[int, str]] = Counter()

    def add(self, item: Any, kind: type[Kind], place: str) -> Kind:
        """`place` is what the object's twins on other ranks have in common with it."""
        key = (id(item), kind is parts.Kept)
        self._parts.pop(key, None)
        part = self._parts[key] = kind(item, f"{type(item).__name__}:{self.cell}:{place}", self.cell)
        if hasattr(item, "__weakref__"):
            weakref.finalize(item, self._parts.pop, key, None).atexit = False
        return part

    def unwrap(self, model: Any) -> None:
        """A DDP wrapper is being dropped. Its module stays a replica until this cell has been repaired."""
        if part := self._parts.pop((id(model), False), None):
            ddp.retire(model)  # a traceback may keep it alive
            unwrapped = parts.Unwrapped(model, part.origin, part.born)
            self._parts[id(unwrapped), False] = unwrapped

    def count(self, place: str) -> str:
        """Number the objects that a cell makes in one place."""
        self._made[self.cell, place] += 1
        return f"{place}:{self._made[self.cell, place]}"

    def find(self, item: Any, kept: bool = False) -> Any:
        return self._parts.get((id(item), kept))

    def living(self, kind: type[Kind]) -> list[Kind]:
        """Return the parts of a kind, oldest first."""
        found = [part for part in list(self._parts.values()) if isinstance(part, kind)]
        return [part for part in found if part.item is not None and part.is_built()]

    def begin_cell(self, cell: int) -> None:
        self.cell, self.senior = cell, None
        for key, part in list(self._parts.items()):
            part.begin_cell()
            if isinstance(part, parts.Unwrapped):
                self._parts.pop(key, None)

    def note_update(self, optimizer: Part) -> None:
        optimizer.since = min(optimizer.since, time.monotonic())
        self.senior = min(self.senior or optimizer, optimizer, key=lambda each: each.since)

    def updates_of(self, item: Any) -> int:
        return part.outermost.updates if (part := self.find(item)) else 0

    def trainer_of(self, module: torch.nn.Module) -> Part | None:
        """Find the optimizer that has last trained a module."""
        own = set(map(id, module.parameters()))
        trainers = [each for each in self.living(parts.Optimizer) if own & set(map(id, each.parameters()))]
        return max(reversed(trainers), key=lambda each: each.updates - each.updates_before, default=None)

    def owners(self, optimizer: parts.Optimizer) -> list[parts.Model]:
        own = set(map(id, optimizer.parameters()))
        return [
            model for model in self.living(parts.Model) if not own.isdisjoint(map(id, model.parameters()))
        ]

    def team(self, optimizer: parts.Optimizer) -> tuple[Team, bool]:
        """Return the ranks that update with this one, and whether they hold shards and not replicas.

        The team is empty if nothing is known to tie the optimizer to other ranks.
        """
        if optimizer.steps_with_all:
            return parts.team_of(), True
        parameters, owners = optimizer.parameters(), self.owners(optimizer)
        teams = parts.meshes_of(parameters)
        if is_instance(optimizer.item, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            teams.add(parts.team_of(optimizer.item.process_group))
        replicas = {id(each) for model in owners if model.replicated for each in model.parameters()}
        whole = not teams and all(model.replicated for model in owners)
        teams.update(model.members() for model in owners)
        if not teams:
            return frozenset(), False
        whole = (
            whole and len(teams) == 1 and replicas.issuperset(id(p) for p in parameters if p.requires_grad)
        )
        # Teams that cross are joined through ranks of which this one knows nothing.
        widest = max(teams, key=len)
        return widest if all(team <= widest for team in teams) else parts.team_of(), not whole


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
    if isinstance(state, torch.nn.Module) and _is_sharded(state):
        raise UsageError(
            "keep_in_sync is for what every rank has a whole copy of, and this module is sharded. "
            "Its shards take each step together without it."
        )
    if registry.on and not registry.find(state, kept=True):
        registry.add(state, parts.Kept, registry.count(call_site())).baseline = digest(state.state_dict())  # type: ignore[attr-defined]
    return state


def _is_sharded(module: torch.nn.Module) -> bool:
    wrapped = any(map(is_fsdp, module.modules()))
    return wrapped or not all(is_whole(each) for each in module.parameters() if each.numel())
