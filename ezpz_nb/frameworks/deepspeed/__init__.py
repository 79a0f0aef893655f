"""DeepSpeed's engine and ZeRO. This package uses DeepSpeed's private names, which nothing checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ezpz_nb.dist import placement
from ezpz_nb.frameworks.base import (
    NO_RANKS,
    ModelAdapter,
    OptimizerAdapter,
    RankSet,
    Slot,
    TensorAdapter,
    all_ranks,
)
from ezpz_nb.frameworks.deepspeed import resetting, saving, shards, unsharding
from ezpz_nb.frameworks.lookup import optimizer_of, register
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

    def replica_ranks(self) -> RankSet:
        engine = self.item
        is_split = engine.zero_optimization_stage() or engine.mpu is not None or engine.has_moe_layers
        optimizer = optimizer_of(self.optimizer())
        if is_split or engine.dp_world_size != engine.world_size or (optimizer and optimizer.shards_state()):
            return NO_RANKS
        return all_ranks()

    def move_to_this_rank(self, saved_on: int) -> None:
        engine, place = self.item, placement.current()
        engine.global_rank = engine._config.global_rank = place.rank
        engine.local_rank = place.local_rank
        writer = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
        engine.save_non_zero_checkpoint = writer == 0
        if sampler := getattr(engine.training_dataloader, "data_sampler", None):
            sampler.rank = place.rank

    def counters(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        yield "", self.item, ("global_steps", "global_samples", "skipped_steps")
        scaler = getattr(self.optimizer(), "loss_scaler", None)
        if scaler is not None and scaler.dynamic:
            yield "loss_scaler", scaler, ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

    def after_loading_weights(self) -> None:
        if self.item.zero_optimization_stage() == 3:
            self.item.empty_partition_cache()
        if optimizer_of(self.optimizer()):
            self.optimizer().refresh_fp32_params()

    def can_unshard(self) -> bool:
        return self.item.zero_optimization_stage() == 3

    def unsharded(self, keeps_changes: bool) -> AbstractContextManager[None]:
        return unsharding.unsharded(self.item, keeps_changes)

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
class OptimizerWrapper(OptimizerAdapter):
    """It steps a torch optimizer on copies of the weights in full precision, and is none itself."""

    package = "deepspeed.runtime.base_optimizer"
    class_name = "DeepSpeedOptimizer"

    def inner(self) -> Any:
        return self.item.optimizer

    def slots(self) -> list[Slot]:
        raise NotImplementedError("DeepSpeed trains in half precision without ZeRO")


@register
class ZeroOptimizer(OptimizerWrapper):
    """The wrappers of all of ZeRO's stages."""

    class_name = "ZeROOptimizer"

    def shards_state(self) -> bool:
        return True

    def state_ranks(self) -> RankSet:
        return all_ranks()

    def flat_state(self, inner: Any) -> Iterator[tuple[str, Any]]:
        return shards.optimizer_state(self.item, inner)

    def slots(self) -> list[Slot]:
        return shards.slots(self.item)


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
