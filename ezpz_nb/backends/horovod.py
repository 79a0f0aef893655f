"""Horovod's DistributedOptimizer."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from ezpz_nb.backends import modules, precision
from ezpz_nb.backends.base import build_optimizer
from ezpz_nb.backends.options import HorovodOptions
from ezpz_nb.backends.stepping import SteppingBackend
from ezpz_nb.dist import collectives, frameworks, world
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.state import Copier

# Horovod exchanges a gradient after this many backward passes, or else when it is told to.
_WHEN_TOLD = sys.maxsize


class HorovodBackend(SteppingBackend):
    name = "horovod"
    _mends_replicas = True
    options: HorovodOptions

    def __init__(self, options: HorovodOptions) -> None:
        super().__init__(options)
        self._hvd = frameworks.start_horovod("torch")
        if self._layout.size("tp") * self._layout.size("pp") > 1:
            raise UsageError("The horovod backend averages over all ranks: use ddp or fsdp with tp or pp.")
        if options.op == "adasum" and self.world_size & (self.world_size - 1):
            raise UsageError(f"Adasum needs a power of two ranks, not {self.world_size}: use op='average'.")

    def _check_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        super()._check_optimizer(model, optimizer)
        if hasattr(optimizer, "set_backward_passes_per_step"):
            raise UsageError("Horovod has already wrapped this optimizer: pass a new one.")

    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]:
        hvd, options = self._hvd, self.options
        optimizer = build_optimizer(optimizer, model.to(self.device))
        modules.require_same_model([*model.parameters(), *model.buffers()], None)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        # Horovod's own function first takes a step to create the state, which changes the training.
        parts.Optimizer(optimizer).copy(Copier(0, None), self.device)
        distributed = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=model.named_parameters(),
            compression=hvd.Compression.fp16 if options.fp16_compression else hvd.Compression.none,
            backward_passes_per_step=_WHEN_TOLD,
            op=getattr(hvd, options.op.capitalize()),
            gradient_predivide_factor=options.gradient_predivide_factor,
        )
        distributed.state.update(optimizer.state)  # Horovod builds a new optimizer, with no state
        precision.autocast_forward(model, self._dtype, self.device)
        return model, distributed

    def _sync_batch_norm(self, model: nn.Module) -> nn.Module:
        return convert_batch_norms(model, self._hvd.SyncBatchNorm)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        # An exchange that has begun cannot be called off, so a notebook begins none during backward.
        overlap = self._is_last_batch() and not (self._paused or retain_graph or world.is_held())
        self.optimizer.set_backward_passes_per_step(1 if overlap else _WHEN_TOLD)
        super()._backward(loss, retain_graph)
        self.optimizer.set_backward_passes_per_step(_WHEN_TOLD)

    def _step(self, last: bool) -> None:
        if not last:
            return
        if world.is_held():
            collectives.barrier()  # wait for a failed peer where Stop can reach, not inside Horovod
        if self.options.op == "adasum" and self.world_size > 1:
            super()._step(last)
            return
        self.optimizer.synchronize()
        with self.optimizer.skip_synchronize():
            super()._step(last)

    def _discard(self) -> None:
        self.optimizer.set_backward_passes_per_step(_WHEN_TOLD)
        super()._discard()


def convert_batch_norms(module: Any, synchronized: type) -> nn.Module:
    """Replace every batch norm by Horovod's, keeping its parameters, statistics and mode."""
    if isinstance(module, modules.BATCH_NORMS):
        new = synchronized(
            module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(new, name, getattr(module, name))
        return new.train(module.training)
    for name, child in module.named_children():
        setattr(module, name, convert_batch_norms(child, synchronized))
    return module
