"""Hugging Face's Accelerate. Its models are DDP's, FSDP's or DeepSpeed's, and need nothing here."""

from __future__ import annotations

from typing import Any

from ezpz_nb.frameworks.base import OptimizerAdapter
from ezpz_nb.frameworks.lookup import register


@register
class AcceleratedOptimizer(OptimizerAdapter):
    """It has no state of its own, and is also stepped for the batches that only accumulate gradients."""

    package = "accelerate.optimizer"
    class_name = "AcceleratedOptimizer"

    def delegate(self) -> Any:
        return self.item.optimizer
