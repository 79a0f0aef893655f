"""Tells of which variables other ranks hold equal copies, and which ranks hold shards that no other has."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.frameworks import RankSet
from ezpz_nb.frameworks.base import NO_RANKS
from ezpz_nb.recovery.parts import UnwrappedReplica
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state.walking import is_a

_CONTAINERS = (list, tuple, dict)


class Spread(NamedTuple):
    shards: RankSet  # the ranks that have shards of a variable
    replicas: RankSet  # those whose part of its models and sharded tensors is the same as this rank's


class Replicas:
    def __init__(self) -> None:
        self._equal_on: dict[int, RankSet] = {}  # by the id of a module or a parameter
        for part in registry.living(UnwrappedReplica):
            self._add_replica(part.adapter)

    def add(self, objects: Iterable[Any]) -> Spread:
        """Take note of all that one variable holds."""
        shard_ranks: set[RankSet] = set()
        replica_ranks = {frameworks.all_ranks()}
        for adapter in filter(None, map(frameworks.adapter_of, objects)):
            if isinstance(adapter, frameworks.ReplicaAdapter):
                if not adapter.is_built():
                    continue
                self._add_replica(adapter)
                replica_ranks.add(adapter.ranks())
            elif isinstance(adapter, frameworks.ModelAdapter) and adapter.is_built():
                self._add_sharded(adapter)
            if ranks := adapter.shard_ranks():
                shard_ranks.add(ranks)
                replica_ranks.add(adapter.replica_ranks())
                self._equal_on[id(adapter.item)] = adapter.replica_ranks()
        return Spread(NO_RANKS.union(*shard_ranks), frozenset.intersection(*replica_ranks))

    def _add_sharded(self, model: frameworks.ModelAdapter) -> None:
        """Under hybrid sharding, other ranks hold the very same shards."""
        if not is_a(model.item, torch.nn.Module) or not model.is_distributed:
            return
        parameters = list(model.item.parameters())
        holders = [model] if model.shard_ranks() else filter(None, map(frameworks.tensor_of, parameters))
        if replicas := {each.replica_ranks() for each in holders}:
            parts = [*model.item.modules(), *parameters, model.optimizer() or model.item]
            self._equal_on.update(dict.fromkeys(map(id, parts), frozenset.intersection(*replicas)))

    def _add_replica(self, model: frameworks.ReplicaAdapter) -> None:
        if not model.shard_ranks():
            parts = chain(model.item.modules(), model.item.parameters())
            self._equal_on.update(dict.fromkeys(map(id, parts), model.ranks()))

    def equal_on(self, value: Any) -> RankSet:
        """Return the ranks on which a value must be equal, because of the way in which it is trained."""
        if registry.find(value, is_synced=True):
            return frameworks.all_ranks()
        if id(value) in self._equal_on:
            return self._equal_on[id(value)]
        if type(value) in _CONTAINERS:
            return self._all_equal_on(value.values() if type(value) is dict else value)
        if is_a(value, torch.optim.Optimizer):
            return self._all_equal_on(each for group in value.param_groups for each in group["params"])
        if is_kind(value, "ezpz_nb.backends.base", "Backend") or is_a(
            value, torch.optim.lr_scheduler.LRScheduler
        ):
            return self.equal_on(getattr(value, "optimizer", None))
        if (part := registry.find(value)) and part.optimizer:
            return self.equal_on(part.optimizer.item)
        inner = frameworks.unwrap_local(value)
        return NO_RANKS if inner is value else self.equal_on(inner)

    def _all_equal_on(self, values: Iterable[Any]) -> RankSet:
        common = None
        for value in values:
            ranks = NO_RANKS if type(value) in _CONTAINERS else self.equal_on(value)
            common = ranks if common is None else common & ranks
            if not common:
                break
        return common or NO_RANKS
