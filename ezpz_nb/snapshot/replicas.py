"""Tells which variables other ranks hold equal copies of, and which ranks hold shards that none else has."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ezpz_nb.compat.spellings import COMPILED_MODULE
from ezpz_nb.recovery.parts import Team, Unwrapped, meshes_of, team_of
from ezpz_nb.recovery.registry import registry
from ezpz_nb.recovery.tensors import is_instance

_SPREAD = {"FullyShardedDataParallel", "DeepSpeedEngine", "PipelineStage", "ZeroRedundancyOptimizer"}
_NOBODY: Team = frozenset()


class Replicas:
    def __init__(self) -> None:
        self._teams: dict[int, Team] = {}
        for part in registry.living(Unwrapped):
            self._add(part.item, part.item.module)

    def add(self, objects: Iterable[Any]) -> Team:
        """Take note of all that one variable holds, and return the ranks that have shards of it."""
        shards = _NOBODY
        by_kind: dict[int, list[Any]] = {}  # by id, since not every class can be hashed
        for each in objects:
            by_kind.setdefault(id(type(each)), []).append(each)
        for alike in by_kind.values():
            kind = type(alike[0])
            if _SPREAD & {base.__name__ for base in kind.__mro__}:
                shards |= team_of()
            elif issubclass(kind, torch.Tensor):
                shards = shards.union(*meshes_of(alike))
            elif issubclass(kind, DistributedDataParallel):
                built = (model for model in alike if "process_group" in vars(model))
                shards = shards.union(*(self._add(model, model) for model in built))
        return shards

    def team(self, value: Any) -> Team:
        """Return the ranks on which a value is equal by the way it is trained."""
        kind = type(value)
        if registry.find(value, kept=True):
            return team_of()
        if id(value) in self._teams:
            return self._teams[id(value)]
        if kind in (list, tuple, dict):
            return self._common(value.values() if kind is dict else value)
        if issubclass(kind, torch.optim.Optimizer):
            return self._common(each for group in value.param_groups for each in group["params"])
        if is_instance(value, "ezpz_nb.backends.base", "Backend") or issubclass(
            kind, torch.optim.lr_scheduler.LRScheduler
        ):
            return self.team(getattr(value, "optimizer", None))
        if (part := registry.find(value)) and part.leader:
            return self.team(part.leader.item)
        inner = getattr(value, COMPILED_MODULE, None) if issubclass(kind, torch.nn.Module) else None
        return _NOBODY if inner is None else self.team(inner)

    def _add(self, wrapper: Any, model: Any) -> Team:
        """Return the ranks that have shards of a DDP model: each has its own of the ignored parameters."""
        team = team_of(wrapper.process_group)
        if wrapper.parameters_to_ignore:
            return team
        self._teams.update(dict.fromkeys(map(id, chain(model.modules(), model.parameters())), team))
        return _NOBODY

    def _common(self, values: Iterable[Any]) -> Team:
        common = None
        for value in values:
            team = _NOBODY if type(value) in (list, tuple, dict) else self.team(value)
            if not (common := team if common is None else common & team):
                break
        return common or _NOBODY
