"""torch's ZeroRedundancyOptimizer, in which each rank has the state of some of the parameters."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from ezpz_nb.frameworks.base import OptimizerAdapter, RankSet, Slot, ranks_of
from ezpz_nb.frameworks.lookup import register


@register
class ZeroRedundancy(OptimizerAdapter):
    package = "torch.distributed.optim"
    class_name = "ZeroRedundancyOptimizer"

    def shards_state(self) -> bool:
        return True

    def state_ranks(self) -> RankSet:
        return ranks_of(self.item.process_group)

    def inner(self) -> Any:
        return vars(self.item).get("optim", self.item)

    def slots(self) -> list[Slot]:
        if not isinstance(vars(self.item).get("optim"), Optimizer):
            raise NotImplementedError("it overlaps its step with DDP's backward pass")
        own = {id(each) for group in self.inner().param_groups for each in group["params"]}
        return [
            Slot(each, number, each if id(each) in own else None)
            for number, group in enumerate(self.item.param_groups)
            for each in group["params"]
        ]
