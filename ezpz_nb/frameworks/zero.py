"""torch's ZeroRedundancyOptimizer, in which each rank has the state of some of the parameters."""

from __future__ import annotations

from ezpz_nb.frameworks.base import OptimizerAdapter, RankSet, ranks_of
from ezpz_nb.frameworks.lookup import register


@register
class ZeroRedundancy(OptimizerAdapter):
    package = "torch.distributed.optim"
    class_name = "ZeroRedundancyOptimizer"

    def shards_state(self) -> bool:
        return True

    def state_ranks(self) -> RankSet:
        return ranks_of(self.item.process_group)
