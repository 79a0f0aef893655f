"""DeepSpeed's engine and ZeRO. This package uses DeepSpeed's private names, which nothing checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ezpz_nb.frameworks.base import ModelAdapter, OptimizerAdapter, RankSet, TensorAdapter, all_ranks
from ezpz_nb.frameworks.deepspeed import resetting, saving, shards
from ezpz_nb.frameworks.lookup import register
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state.shards import Shard


@register
class Engine(ModelAdapter):
    """A model and its optimizer in one."""

    package = "deepspeed.runtime.engine"
    class_name = "DeepSpeedEngine"
    backend_name = "deepspeed"
    inner_name = "module"
    hook_packages = ("deepspeed",)
    update_method = "_take_model_step"  # step() calls it on the last batch of an accumulation

    def is_built(self) -> bool:
        return "engine_timers" in vars(self.item)

    def optimizer(self) -> Any:
        return vars(self.item).get("optimizer")

    def check_can_unwrap(self) -> None:
        if any(map(PartitionedParameter.recognizes, self.item.parameters())):
            raise UsageError(
                "ZeRO stage 3 is tied into its modules; pull dict(MODEL.named_parameters()) as NAME"
            )

    def is_accumulating(self) -> bool:
        batches = self.item.micro_steps % self.item.gradient_accumulation_steps()
        return batches > 0 or self.item.losses is not None

    def reset(self) -> bool:
        resetting.drop_unfinished_step(self.item)
        return True

    def reduce(self) -> Any:
        return saving.reduce_with_settings(self.item)

    @classmethod
    def reduce_other(cls, value: Any) -> Any:
        return saving.reduce_other(value)


@register
class ZeroOptimizer(OptimizerAdapter):
    """The wrappers of all of ZeRO's stages. They are no torch optimizers."""

    package = "deepspeed.runtime.base_optimizer"
    class_name = "ZeROOptimizer"

    def shards_state(self) -> bool:
        return True

    def state_ranks(self) -> RankSet:
        return all_ranks()

    def flat_state(self, inner: Any) -> Iterator[tuple[str, Any]]:
        return shards.optimizer_state(self.item, inner)


@register
class PartitionedParameter(TensorAdapter):
    """Under stage 3, the parameter itself is empty, and an attribute has this rank's slice."""

    is_flat = True

    @classmethod
    def recognizes(cls, tensor: torch.Tensor) -> bool:
        return vars(tensor).get("ds_tensor") is not None

    def shard(self) -> Shard:
        return shards.partition(self.item, self.item.ds_tensor)

    def gradient(self) -> Shard | None:
        return shards.gradient_in_stage_3(self.item)


@register
class LinkedParameter(TensorAdapter):
    """Under stages 1 and 2 the parameter is whole, and its attributes lead to the optimizer's slices."""

    is_sharded = False

    @classmethod
    def recognizes(cls, tensor: torch.Tensor) -> bool:
        return "get_full_hp_param" in vars(tensor) or "_hp_mapping" in vars(tensor)

    def gradient(self) -> Shard | None:
        return shards.gradient_in_stages_1_and_2(self.item)
