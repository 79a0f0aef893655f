"""ezpz's ways to measure a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ezpz_nb import profile
from ezpz_nb.dist import get_logger, get_rank
from ezpz_nb.profile.summary import ModelSummary
from ezpz_nb.views.terminal import show


def model_summary(
    model: Any, verbose: bool = False, depth: int = 1, input_size: Sequence[int] | None = None
) -> ModelSummary:
    """`ezpz_nb.model_summary`, with ezpz's arguments. With `verbose`, rank 0 prints it too."""
    summary = profile.model_summary(model, input_size, depth)
    if verbose and get_rank() == 0:
        show(summary)
    return summary


def try_estimate(model: Any, input_shape: Sequence[int], *, backward: bool = True) -> int:
    """`estimate_model_flops`; or 0, with a warning, for a model that cannot be measured."""
    try:
        return profile.estimate_model_flops(model, input_shape, backward)
    except Exception as error:  # the model's own code runs here, and may raise anything
        get_logger("ezpz_nb.flops").warning("The model's FLOPs are not known, and count as 0: %s", error)
        return 0
