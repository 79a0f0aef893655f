"""The stages and schedules of `torch.distributed.pipelining`."""

from __future__ import annotations

from typing import Any

import torch

from ezpz_nb.compat.abilities import RESET_PIPELINE
from ezpz_nb.frameworks.base import ModelAdapter, RankSet, ranks_of
from ezpz_nb.frameworks.lookup import model_of, register

# What a schedule fills during one step. Only some schedules have these.
_WITHIN_A_STEP = ("fwd_recv_ops", "bwd_recv_ops", "backward_counter", "unshard_ops", "unsharded_stages")


@register
class PipelineStage(ModelAdapter):
    package = "torch.distributed.pipelining.stage"
    class_name = "_PipelineStageBase"

    def is_built(self) -> bool:
        return "submod" in vars(self.item) and "group" in vars(self.item)

    def module(self) -> Any:
        return self.item.submod

    def stages(self) -> list[tuple[Any, int]]:
        return [(self.item.submod, self.item.stage_index)]

    def ranks(self) -> RankSet:
        return ranks_of(self.item.group)

    def reset(self) -> bool:
        """torch 2.16 refuses to step while a buffer awaits its message. The repair has ended those waits."""
        for name in ("args_recv_info", "grad_recv_info"):
            for receives in getattr(self.item, name, {}).values():
                for receive in receives:
                    if hasattr(receive, "take_buffer") and receive.buffer is not None:
                        receive.take_buffer()
        return True


@register
class PipelineSchedule(ModelAdapter):
    package = "torch.distributed.pipelining.schedules"
    class_name = "_PipelineSchedule"
    first_method = "step"

    def is_built(self) -> bool:
        return True

    def parameters(self) -> list[torch.Tensor]:
        return []  # its stages answer for them

    def stages(self) -> list[tuple[Any, int]]:
        found = {}
        for value in vars(self.item).values():  # it has one stage, or a list of them
            for each in value if type(value) is list else [value]:
                stage = model_of(each)
                if isinstance(stage, PipelineStage) and stage.is_built():
                    found[id(each)] = stage
        return [entry for stage in found.values() for entry in stage.stages()]

    def reset(self) -> bool:
        """The next step clears the stages by itself, except for their receives."""
        if not RESET_PIPELINE.on:
            return False
        getattr(self.item, "_internal_losses", []).clear()
        for name, value in vars(self.item).items():
            if name in _WITHIN_A_STEP:
                value.clear()
            elif name.endswith("initialized"):  # the first step exchanges shapes, and some stages may have
                setattr(self.item, name, False)
        return True
