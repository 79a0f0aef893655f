"""After a fault: describes this rank's models for comparison, and copies another rank's replica over them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ezpz_nb.backends.modules import is_instance, wrapper_of
from ezpz_nb.compat import c10d, fsdp
from ezpz_nb.compat import ddp as reducers
from ezpz_nb.compat.abilities import RESET_FSDP
from ezpz_nb.engine.training.registry import GradScaler, Steps, TrainingRegistry
from ezpz_nb.engine.training.replica_state import Copier, digest
from ezpz_nb.protocol.replies import ModelSurvey, OptimizerSurvey, TrainingSurvey

_PARAMETERS = "parameters"


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _is_shard(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "device_mesh") or is_instance(
        parameter, "torch.distributed.fsdp", "FlatParameter"
    )


def _shared_parameters(ddp: Any) -> list[torch.Tensor]:
    return [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]


class Replicas:
    def __init__(self, registry: TrainingRegistry, namespace: dict[str, Any]) -> None:
        self._registry = registry
        self._namespace = namespace

    def survey(self, compare: bool) -> TrainingSurvey:
        """Describe each DDP model, and how far each optimizer that is not a replica's has stepped."""
        models: dict[str, ModelSurvey] = {}
        replicated: set[int] = set()
        for key, ddp in self._models().items():
            parts = self._parts(ddp)
            steps = [self._steps(part) for part in parts.values() if isinstance(part, Optimizer)]
            replicated.update(map(id, parts.values()))
            models[key] = {
                "name": self._name(ddp),
                "size": ddp.process_group.size(),
                "in_backward": reducers.is_in_backward(ddp),
                "steps": sum(count.done for count in steps),
                "torn": any(count.torn for count in steps),
                "digests": {name: digest(self._state(part)) for name, part in parts.items() if compare},
            }
        optimizers = self._registry.living(Optimizer)
        replicated.update(id(optimizer.optim) for optimizer in optimizers if hasattr(optimizer, "optim"))
        others: dict[str, OptimizerSurvey] = {
            self._registry.label(optimizer): {
                "name": self._name(optimizer),
                "sharded": hasattr(optimizer, "optim") or any(map(_is_shard, _parameters_of(optimizer))),
                "steps": self._steps(optimizer).done,
                "torn": self._steps(optimizer).torn,
            }
            for optimizer in optimizers
            if id(optimizer) not in replicated
        }
        mid_iteration = any(map(fsdp.is_mid_iteration, fsdp.roots()))
        return {"models": models, "optimizers": others, "mid_iteration": mid_iteration}

    def reset(self, keys: Collection[str], sharded: bool) -> list[str]:
        """Make models forget their half-done iteration. Return the names of those that cannot."""
        failed = []
        for key, ddp in sorted(self._models().items()):  # a reset communicates, so all go in one order
            reducers.agree_on_buffers(ddp)
            if key in keys and not reducers.reset(ddp):
                failed.append(self._name(ddp))
        for root in fsdp.roots() if sharded else ():
            try:
                fsdp.forget_iteration(root)
            except (AttributeError, TypeError):  # a name has kept its spelling and changed its meaning
                failed.append(self._name(root))
        if sharded and not RESET_FSDP.on:
            models = [each for each in list(self._namespace.values()) if isinstance(each, torch.nn.Module)]
            failed += [self._name(model) for model in models if wrapper_of(model) == "fsdp"]
        return failed

    def resync(self, key: str, source: int, names: list[str], secret: str) -> None:
        """Make the named parts of this rank's replica of a model equal to those on `source`."""
        ddp = self._models().get(key)
        if ddp is None:
            return
        parts, receiving = self._parts(ddp), dist.get_rank() != source
        parameters = _shared_parameters(ddp)
        copier = Copier(source, ddp.process_group, parameters[0].device, secret.encode())
        for name in names:
            if name == _PARAMETERS:
                for parameter in parameters:
                    # A gradient that this rank has not applied yet would otherwise be applied twice.
                    state = [] if receiving else [parameter, parameter.grad]
                    value, gradient = copier.copy(state)
                    if receiving:
                        parameter.detach().copy_(value)
                        parameter.grad = gradient
                continue
            state = copier.copy(None if receiving else self._state(parts[name]))
            if receiving and state:
                parts[name].load_state_dict(state)

    def _models(self) -> dict[str, Any]:
        names = {group: name for name, group in c10d.groups().items()}
        return {
            f"{names[ddp.process_group]}|{self._registry.label(ddp)}": ddp
            for ddp in self._registry.living(DistributedDataParallel)
            if reducers.is_built(ddp) and ddp.process_group in names
        }

    def _parts(self, ddp: Any) -> dict[str, Any]:
        """Collect all that must be equal across the replicas of one model."""
        parameters = _shared_parameters(ddp)
        if any(map(_is_shard, parameters)):
            return {}
        own = set(map(id, parameters))
        everyone = self._registry.living(Optimizer)
        # ZeroRedundancyOptimizer and the optimizer inside it hold a different share on each rank.
        shares = {id(part) for each in everyone if hasattr(each, "optim") for part in (each, each.optim)}
        trainers = [each for each in everyone if own.intersection(map(id, _parameters_of(each)))]
        schedulers = [
            scheduler
            for scheduler in self._registry.living(LRScheduler)
            if any(getattr(scheduler, "optimizer", None) is trainer for trainer in trainers)
        ]
        optimizers = [trainer for trainer in trainers if id(trainer) not in shares]
        scalers = [scaler for scaler in self._registry.living(GradScaler) if vars(scaler)]  # built
        return {_PARAMETERS: parameters, **self._registry.label_among([*optimizers, *schedulers, *scalers])}

    @staticmethod
    def _state(part: Any) -> Any:
        return part if isinstance(part, list) else part.state_dict()

    def _steps(self, optimizer: Any) -> Steps:
        return self._registry.steps.get(optimizer) or Steps()

    def _name(self, item: Any) -> str:
        names = (name for name, value in list(self._namespace.items()) if value is item and name[0] != "_")
        return next((f"`{name}`" for name in names), f"a {type(item).__name__}")
