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
from ezpz_nb.recovery.copying import Copier

# With this as backward_passes_per_step, Horovod reduces gradients only when synchronize() is called.
_ONLY_ON_SYNCHRONIZE = sys.maxsize


class HorovodBackend(SteppingBackend):
    name = "horovod"
    _mends_replicas = True
    options: HorovodOptions

    def __init__(self, options: HorovodOptions) -> None:
        super().__init__(options)
        self._hvd = frameworks.start_horovod("torch")
        if self._layout.size("tp") * self._layout.size("pp") > 1:
            raise UsageError("The horovod backend averages over all ranks: use ddp or fsdp with tp or pp.")
        is_power_of_two = self.world_size & (self.world_size - 1) == 0
        if options.op == "adasum" and not is_power_of_two:
            raise UsageError(f"Adasum needs a power of two ranks, not {self.world_size}: use op='average'.")

    def _check_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        super()._check_optimizer(model, optimizer)
        if hasattr(optimizer, "set_backward_passes_per_step"):
            raise UsageError("Horovod has already wrapped this optimizer: pass a new one.")

    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]:
        hvd = self._hvd
        options = self.options
        optimizer = build_optimizer(optimizer, model.to(self.device))
        modules.require_same_model([*model.parameters(), *model.buffers()], None)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        # hvd.broadcast_optimizer_state would first take a step to create the state, which alters training.
        parts.Optimizer(optimizer).copy(Copier(0, None), self.device)
        distributed = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=model.named_parameters(),
            compression=hvd.Compression.fp16 if options.fp16_compression else hvd.Compression.none,
            backward_passes_per_step=_ONLY_ON_SYNCHRONIZE,
            op=getattr(hvd, options.op.capitalize()),
            gradient_predivide_factor=options.gradient_predivide_factor,
        )
        distributed.state.update(optimizer.state)  # Horovod builds a new optimizer, with no state
        precision.autocast_forward(model, self._dtype, self.device)
        return model, distributed

    def _sync_batch_norm(self, model: nn.Module) -> nn.Module:
        return convert_batch_norms(model, self._hvd.SyncBatchNorm)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        # Horovod cannot cancel an all-reduce after a fault, so in a notebook none starts during backward.
        overlap = self._is_last_batch() and not (self._paused or retain_graph or world.is_held())
        self.optimizer.set_backward_passes_per_step(1 if overlap else _ONLY_ON_SYNCHRONIZE)
        super()._backward(loss, retain_graph)
        self.optimizer.set_backward_passes_per_step(_ONLY_ON_SYNCHRONIZE)

    def _step(self, last: bool) -> None:
        if not last:
            return
        if world.is_held():
            # If a peer has failed, wait for it here, where Stop can interrupt, and not inside Horovod.
            collectives.barrier()
        if self.options.op == "adasum" and self.world_size > 1:
            super()._step(last)
            return
        self.optimizer.synchronize()
        with self.optimizer.skip_synchronize():
            super()._step(last)

    def _discard(self) -> None:
        self.optimizer.set_backward_passes_per_step(_ONLY_ON_SYNCHRONIZE)
        super()._discard()


def convert_batch_norms(module: Any, synchronized: type) -> nn.Module:
    """Replace every batch norm by Horovod's, with the same parameters, statistics and mode."""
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
