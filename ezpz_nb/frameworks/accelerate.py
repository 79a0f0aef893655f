"""Hugging Face's Accelerate. Its models are DDP's, FSDP's or DeepSpeed's, and need nothing here."""

from __future__ import annotations

import os
from typing import Any

from ezpz_nb.dist import devices
from ezpz_nb.frameworks.base import OptimizerAdapter
from ezpz_nb.frameworks.lookup import register


@register
class AcceleratedOptimizer(OptimizerAdapter):
    """It has no state of its own, and is also stepped for the batches that only accumulate gradients."""

    package = "accelerate.optimizer"
    class_name = "AcceleratedOptimizer"

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        # Accelerate and the Trainer would take the node's GPUs, even if the ranks were started on the CPU.
        if devices.get_torch_device_type() == "cpu" and devices.get_gpus_per_node():
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")

    def delegate(self) -> Any:
        return self.item.optimizer
