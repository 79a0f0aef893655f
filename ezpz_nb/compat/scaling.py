"""The private state that a gradient scaler keeps within one iteration."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ezpz_nb.compat.abilities import RESET_SCALER


def end_iteration(scaler: Any, optimizers: Iterable[Any]) -> bool:
    """Finish the iteration if its step was taken, or else forget it. Return whether this torch can."""
    if not RESET_SCALER.on:
        return False
    if any(state["stage"].name == "STEPPED" for state in scaler._per_optimizer_states.values()):
        scaler.update()
    scaler._per_optimizer_states.clear()
    for optimizer in filter(None, optimizers):  # a fused optimizer is lent these for the length of its step
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)
    return True
