"""The private state that a pipeline schedule keeps within one step, which a fault leaves half done."""

from __future__ import annotations

from typing import Any

from ezpz_nb.compat.abilities import RESET_PIPELINE

STAGES = ("torch.distributed.pipelining.stage", "_PipelineStageBase")
SCHEDULES = ("torch.distributed.pipelining.schedules", "_PipelineSchedule")
# Only some schedules have these.
_WITHIN_A_STEP = ("fwd_recv_ops", "bwd_recv_ops", "backward_counter", "unshard_ops", "unsharded_stages")


def forget_step(schedule: Any) -> bool:
    """Return whether this torch can. The next step clears the stages itself, but for their receives."""
    if not RESET_PIPELINE.on:
        return False
    getattr(schedule, "_internal_losses", []).clear()
    for name, value in vars(schedule).items():
        if name in _WITHIN_A_STEP:
            value.clear()
        elif name.endswith("initialized"):  # the first step exchanges shapes, and some stages may be past it
            setattr(schedule, name, False)
    return True


def forget_receives(stage: Any) -> None:
    """torch 2.16 refuses to step while a buffer awaits its message. The repair has ended those waits."""
    for name in ("args_recv_info", "grad_recv_info"):
        for receives in getattr(stage, name, {}).values():
            for receive in receives:
                if hasattr(receive, "take_buffer") and receive.buffer is not None:
                    receive.take_buffer()
