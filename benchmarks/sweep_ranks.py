"""The ranks' side of `sweep.py`: an architecture in a wrapper, with an optimizer and a schedule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import sweep_models
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ezpz_nb as ezpz


def _timm_optimizer(name: str, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    import timm.optim

    return timm.optim.create_optimizer_v2(parameters, name, lr=1e-3)


def _adafactor(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=1e-3, relative_step=False)


OPTIMIZERS: dict[str, Callable[[list[nn.Parameter]], torch.optim.Optimizer]] = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-3),
    "fused_adam": functools.partial(torch.optim.Adam, lr=1e-3, fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-4, momentum=0.5),
    "nadam": functools.partial(torch.optim.NAdam, lr=1e-3),
    "adafactor": _adafactor,
    "lamb": functools.partial(_timm_optimizer, "lamb"),
    "lookahead": functools.partial(_timm_optimizer, "lookahead_adam"),
}


def _schedule(name: str, optimizer: torch.optim.Optimizer) -> Any:
    schedules = torch.optim.lr_scheduler
    if name == "lambda":
        return schedules.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    if name == "sequential":
        parts = [schedules.LinearLR(optimizer, total_iters=3), schedules.CosineAnnealingLR(optimizer, 9)]
        return schedules.SequentialLR(optimizer, parts, [3])
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 3, 20)


def _ddp(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model, find_unused_parameters=True)


def _fsdp2(model: nn.Module) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (ezpz.get_world_size(),))
    for blocks in [each for each in model.modules() if type(each) is nn.ModuleList][:1]:
        for block in blocks:
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _fsdp1(model: nn.Module) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def _compile(model: nn.Module) -> nn.Module:
    torch.compiler.reset()  # or the sweep's many models would exceed the limit on recompiling
    return torch.compile(model, backend="eager")


def _lora(model: nn.Module) -> nn.Module:
    import peft

    adapted = ("Linear", "Conv1D")
    names = [name for name, each in model.named_modules() if type(each).__name__ in adapted]
    names = [name for name in names if not name.endswith(("lm_head", "decoder", "embed_out", "out_proj"))]
    config = peft.LoraConfig(r=2, target_modules=names[-3:], lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _weight_norm(model: nn.Module) -> nn.Module:
    layers = [each for each in model.modules() if isinstance(each, (nn.Linear, nn.Conv2d, nn.LayerNorm))]
    nn.utils.parametrizations.weight_norm(layers[0])
    return model


def _checkpoint(model: nn.Module) -> nn.Module:
    """Each library's own switch for activation checkpointing, where it has one."""
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing()
    return model


WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "none": lambda model: model,
    "ddp": _ddp,
    "fsdp2": _fsdp2,
    "fsdp1": _fsdp1,
    "compile": _compile,
    "lora": _lora,
    "weight_norm": _weight_norm,
    "checkpoint": _checkpoint,
}


class Training:
    """`wrappers` are applied in order. The last may be "accelerate", with bf16 and accumulation."""

    def __init__(self, architecture: str, wrappers: str, optimizer: str, schedule: str, seed: int) -> None:
        self.architecture, self.accelerator = architecture, None
        torch.manual_seed(seed)
        model = sweep_models.ARCHITECTURES[architecture].make().train()
        for name in wrappers.split("+"):
            model = model if name == "accelerate" else WRAPPERS[name](model)
        torch.manual_seed(seed + 1 + ezpz.get_rank())
        self.model = model
        self.optimizer = OPTIMIZERS[optimizer]([each for each in model.parameters() if each.requires_grad])
        self.schedule = _schedule(schedule, self.optimizer)
        if wrappers.endswith("accelerate"):
            self._prepare()

    def _prepare(self) -> None:
        import accelerate

        handler = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
        self.accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2, kwargs_handlers=[handler]
        )
        prepared = self.accelerator.prepare(self.model, self.optimizer, self.schedule)
        self.model, self.optimizer, self.schedule = prepared

    def step(self) -> float:
        accelerator = self.accelerator
        with accelerator.accumulate(self.model) if accelerator else contextlib.nullcontext():
            loss = sweep_models.loss_of(self.model, sweep_models.batch_for(self.architecture))
            if accelerator:
                accelerator.backward(loss)
            else:
                loss.backward()
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
        return loss.item()


def train(namespace: dict[str, Any], names: list[str], steps: int) -> dict[str, Any]:
    """Return the losses of each variable, or the error that it raised."""
    results: dict[str, Any] = {}
    for name in names:
        try:
            results[name] = [repr(namespace[name].step()) for _ in range(steps)]
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"[:300]
        if name != names[-1]:  # so that a case which fails does not shift the random numbers of the next
            torch.manual_seed(1000 * names.index(name) + ezpz.get_rank())
    return results


def build(namespace: dict[str, Any], cases: dict[str, tuple[Any, ...]], steps: int) -> dict[str, str]:
    """Make each case a variable and train it. Return why some cannot be trained even with no snapshot."""
    refused = {}
    for name, case in cases.items():
        try:
            training = Training(*case)
            for _ in range(steps):
                training.step()
            namespace[name] = training
        except Exception as error:
            refused[name] = f"{type(error).__name__}: {error}"[:300]
    return refused
