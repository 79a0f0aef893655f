"""One process, with no process group."""

from __future__ import annotations

from typing import Any

from torch import nn

from ezpz_nb.backends import precision
from ezpz_nb.backends.base import build_optimizer
from ezpz_nb.backends.stepping import SteppingBackend


class SingleBackend(SteppingBackend):
    """Rank 0 of 1, even inside a larger world: each process then trains a model of its own."""

    name = "single"
    distributed = False

    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]:
        model.to(self.device)
        optimizer = build_optimizer(optimizer, model)
        precision.autocast_forward(model, self._dtype, self.device)
        return model, optimizer
