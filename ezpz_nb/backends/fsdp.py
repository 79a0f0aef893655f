"""torch's fully_shard."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ezpz_nb.backends import modules, wrap
from ezpz_nb.backends.base import build_optimizer
from ezpz_nb.backends.options import FSDPOptions
from ezpz_nb.backends.stepping import SteppingBackend
from ezpz_nb.dist import mesh, placement
from ezpz_nb.frameworks.fsdp2 import FullyShard
from ezpz_nb.protocol.errors import UsageError


class FSDPBackend(SteppingBackend):
    name = "fsdp"
    options: FSDPOptions

    def __init__(self, options: FSDPOptions) -> None:
        wrap.require_fsdp()
        super().__init__(options)
        self._shard_size = self._hybrid_shard_size()
        self._exchanging = True  # the last value given to set_requires_gradient_sync

    def _hybrid_shard_size(self) -> int | None:
        hybrid_shard = self.options.hybrid_shard
        if hybrid_shard is False:
            return None
        replicas = dist.get_world_size(self._replicas)
        # True means that the model is sharded within each node.
        size = max(1, replicas // placement.get_num_nodes()) if hybrid_shard is True else hybrid_shard
        if replicas % size:
            raise UsageError(
                f"hybrid_shard splits the model over {size} ranks, which does not divide the {replicas} "
                "data-parallel ranks: give a number that does."
            )
        return size

    def _check_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        super()._check_optimizer(model, optimizer)
        if isinstance(optimizer, Optimizer) and optimizer.state:
            raise UsageError(
                "FSDP replaces the parameters, and this optimizer has state for the old ones: "
                "pass a function, such as lambda parameters: torch.optim.Adam(parameters)."
            )
        if self._shard_size and modules.has_dtensors(model):
            raise UsageError("hybrid_shard does not combine with a tensor-parallel model: drop one of them.")

    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]:
        options = self.options
        if not isinstance(optimizer, Optimizer):
            # Build it once and discard it, so that a mistake raises before the model has been sharded.
            build_optimizer(optimizer, model)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        device_mesh = mesh.replica_mesh(self._shard_size) if self._shard_size else None
        wrap.shard(
            model,
            device_mesh,
            self._dtype,
            options.reshard_after_forward,
            options.cpu_offload,
            options.blocks,
        )
        if isinstance(optimizer, Optimizer):
            sharded = dict(model.named_parameters())
            for group in optimizer.param_groups:
                group["params"] = [sharded[names[id(parameter)]] for parameter in group["params"]]
        self._exchanging = True
        return model, build_optimizer(optimizer, model)

    def _prepare_batch(self) -> None:
        # Reduce even while accumulating, because whole gradients would cost the memory that FSDP saves.
        should_sync = not self._paused
        if self._exchanging != should_sync:
            self._exchanging = should_sync
            self.model.set_requires_gradient_sync(should_sync)

    def _discard(self) -> None:
        FullyShard(self.model).reset()
        self._reshard()
        super()._discard()

    def _reshard(self) -> None:
        """Free the unsharded parameters that a forward pass without a backward leaves. A load misses them."""
        for module in self.model.modules():
            if modules.wrapper_of(module) == "fsdp" and hasattr(module, "reshard"):
                module.reshard()
