"""torch's DistributedDataParallel, with or without a sharded optimizer."""

from __future__ import annotations

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ezpz_nb.backends import checkpoint, tensor_files
from ezpz_nb.backends.base import build_optimizer
from ezpz_nb.backends.options import DDPOptions
from ezpz_nb.backends.stepping import SteppingBackend
from ezpz_nb.backends.wrap import replicate
from ezpz_nb.dist.collectives import gather_objects
from ezpz_nb.frameworks.ddp import DDP


class DDPBackend(SteppingBackend):
    name = "ddp"
    options: DDPOptions

    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]:
        optimizer = build_optimizer(optimizer, model.to(self.device))
        wrapped = replicate(model, self._replicas, self._dtype, **self.options.keywords)
        if self.options.shard_optimizer:
            optimizer = self._shard(optimizer)
        return wrapped, optimizer

    def _shard(self, optimizer: Optimizer) -> Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        if isinstance(optimizer, ZeroRedundancyOptimizer):
            return optimizer
        accepted = inspect.signature(type(optimizer)).parameters
        sharded = ZeroRedundancyOptimizer(
            optimizer.param_groups,
            type(optimizer),
            self._replicas,
            **{name: value for name, value in optimizer.defaults.items() if name in accepted},
        )
        for group in sharded.optim.param_groups:
            for parameter in group["params"]:
                if parameter in optimizer.state:
                    sharded.optim.state[parameter] = optimizer.state[parameter]
        return sharded

    def _prepare_batch(self) -> None:
        # DDP's no_sync() sets this same flag. The forward pass reads it, so it must be set before the batch.
        if isinstance(self.model, DistributedDataParallel):
            self.model.require_backward_grad_sync = self._is_last_batch() and not self._paused

    def _discard(self) -> None:
        if isinstance(self.model, DistributedDataParallel):
            DDP(self.model).forget_backward()
        super()._discard()

    def _write(self, folder: Path) -> dict[str, Any]:
        # Save the order of DDP's gradient buckets, since it affects rounding. The first replica's is enough.
        is_first = isinstance(self.model, DistributedDataParallel) and dist.get_rank(self._replicas) == 0
        orders = gather_objects(DDP(self.model).gradient_order() if is_first else None)
        return {**super()._write(folder), "gradient_orders": orders}

    def _read(self, saved: checkpoint.Saved) -> None:
        super()._read(saved)
        orders = saved.facts.get("gradient_orders", ())
        if isinstance(self.model, DistributedDataParallel) and len(orders) == self.world_size:
            DDP(self.model).set_gradient_order(orders[dist.get_process_group_ranks(self._replicas)[0]])

    def _holdings(self) -> tensor_files.RankState:
        holdings = super()._holdings()
        return replace(holdings, own_share=getattr(self.optimizer, "optim", None))
