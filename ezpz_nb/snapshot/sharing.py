"""Decides, as a rank saves, which of its variables can stand in for those of a rank that cannot answer."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.frameworks import RankSet
from ezpz_nb.frameworks.base import NO_RANKS
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.snapshot import plain
from ezpz_nb.snapshot.outlines import SmallTensor
from ezpz_nb.snapshot.replicas import Replicas
from ezpz_nb.snapshot.variables import Pickled
from ezpz_nb.snapshot.watching import Agreement
from ezpz_nb.state import torch_objects


class Sharing:
    def __init__(
        self, pickled: Mapping[str, Pickled], values: Mapping[str, Any], code: Mapping[str, RankSet]
    ) -> None:
        """`code` has the ranks on which each function, class and import is known to be the same."""
        self.for_absent: dict[int, dict[str, Any]] = {}  # what each has to know about the variables it gets
        self.replica_of: list[int] = []
        self._replicas = Replicas()
        self._spreads = {name: self._replicas.add(variable.objects) for name, variable in pickled.items()}
        self.shard_ranks = NO_RANKS.union(*(each.shards for each in self._spreads.values()))
        self._may_go_to: dict[str, RankSet] = {}
        self._trained: set[str] = set()  # the variables whose own pickles have parameters or an optimizer
        self._histories: set[str] = set()
        for name, variable in pickled.items():  # each comes after those that it needs
            needed = [self._may_go_to[other] for other in variable.needs]
            self._may_go_to[name] = self._spreads[name].replicas.intersection(*needed)
            examples = {id(type(each)): each for each in variable.objects}.values()
            if any(map(_may_be_trained, examples)) and any(map(_is_trained, variable.objects)):
                self._trained.add(name)
            if any(is_kind(each, "ezpz_nb.history.run", "History") for each in examples):
                self._histories.add(name)
        self._known = {name: code.get(name) or self._equal_by_training(values.get(name)) for name in pickled}
        self._equal_on = dict(self._known)

    def is_replica(self, model: Any) -> bool:
        return self._equal_by_training(model) == frameworks.all_ranks()

    def add_absent(self, rank: int, agreement: Agreement) -> None:
        for name in agreement.equal:
            if rank in self._may_go_to.get(name, ()):
                self._equal_on[name] |= {rank}
        given = {name for name, ranks in self._equal_on.items() if rank in ranks}
        compared = {name for name in given if rank not in self._known[name]}
        sharded = {name for name in self._trained if self._spreads[name].shards}
        has_same_shards = all(rank in each.replicas for each in self._spreads.values() if each.shards)
        if rank in self.shard_ranks and has_same_shards and sharded <= given:
            self.replica_of.append(rank)
        self.for_absent[rank] = {
            "is_replica": rank in self.replica_of,
            "own_values": {
                name: [[path, _encode(value)] for path, value in places]
                for name, places in agreement.own_values.items()
                if name in given
            },
            "changed": [name for name in agreement.changed if name in compared],
            "outdated": [name for name in agreement.outdated if name in given],
            "lacking": [place for place in agreement.lacking if place.partition(".")[0] in compared],
            "sampled": [name for name in agreement.sampled if name in compared],
        }

    def describe(self, name: str) -> dict[str, Any]:
        return {
            "equal_on": format_ranks(self._equal_on[name]),
            "has_shards": bool(self._spreads[name].shards),
            "is_trained": name in self._trained,
            "has_history": name in self._histories,
        }

    def _equal_by_training(self, value: Any) -> RankSet:
        with contextlib.suppress(Exception):  # an object whose constructor never ran is equal to none
            return self._replicas.equal_on(value)
        return NO_RANKS


def _encode(value: Any) -> Any:
    return {"small tensor": vars(value)} if type(value) is SmallTensor else plain.encode(value)


def _may_be_trained(value: Any) -> bool:
    return issubclass(type(value), (torch.Tensor, torch.optim.Optimizer))


def _is_trained(value: Any) -> bool:
    if issubclass(type(value), torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or (value.requires_grad and torch_objects.is_leaf(value))
    return issubclass(type(value), torch.optim.Optimizer)
