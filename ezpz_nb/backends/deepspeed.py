"""DeepSpeed's engine, with ZeRO stages 0 to 3."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ezpz_nb.backends import checkpoint, deepspeed_config, modules, precision
from ezpz_nb.backends.base import Backend, build_optimizer
from ezpz_nb.backends.options import DeepSpeedOptions
from ezpz_nb.dist import deepspeed_private, frameworks, mesh
from ezpz_nb.dist.options import positive_number
from ezpz_nb.frameworks.deepspeed.resetting import drop_unfinished_step
from ezpz_nb.protocol.errors import UsageError

_TAG = "deepspeed"


class DeepSpeedBackend(Backend):
    """`config` is the config that DeepSpeed gets."""

    name = "deepspeed"
    checkpoint_format = "deepspeed"
    options: DeepSpeedOptions
    _shows_gradients = False

    def __init__(self, options: DeepSpeedOptions) -> None:
        super().__init__(options)
        self._deepspeed = frameworks.start_deepspeed()
        if self._layout.size("pp") > 1:
            raise UsageError("The deepspeed backend does not run pipelines: use ddp or fsdp with pp.")
        replicas = dist.get_world_size(self._replicas)
        self.config = deepspeed_config.build_config(options, replicas, self.device.type)
        self._layer_drop = _read_layer_drop(self.config.pop("progressive_layer_drop", {}))
        self._stage = deepspeed_config.zero_stage(self.config)
        self._mends_replicas = self._stage == 0
        self._dtype = precision.low_dtype(deepspeed_config.precision_of(self.config), self.device)
        self._groups = _Groups if self._layout.size("tp") > 1 else None
        try:
            self._deepspeed.DeepSpeedConfig(self.config, self._groups)
        except Exception as error:  # it raises anything from AssertionError to its own classes
            raise UsageError(f"DeepSpeed refuses its config: {error}") from None
        deepspeed_config.check_keys(self.config, deepspeed_private.config_keys() | deepspeed_config.SECTIONS)
        deepspeed_config.check_release(self.config, self._deepspeed.__version__)
        self.gradient_accumulation_steps = self.config[deepspeed_config.ACCUMULATION]
        if {deepspeed_config.BATCH, "train_batch_size"} & set(deepspeed_config.read_config(options.config)):
            self.batch_size_per_device = self.config[deepspeed_config.BATCH]

    def _check_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        if "optimizer" not in self.config:
            super()._check_optimizer(model, optimizer)
        elif optimizer is not None:
            raise UsageError("The DeepSpeed config names an optimizer too: call wrap(model), or remove that.")
        if self._stage and getattr(optimizer, "state", None):
            raise UsageError(
                "ZeRO replaces the parameters, and this optimizer has state for the old ones: "
                "pass a function, such as lambda parameters: torch.optim.Adam(parameters)."
            )
        if modules.has_dtensors(model):
            raise UsageError("DeepSpeed cannot train DTensor parameters: use the fsdp backend.")

    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]:
        if self._layer_drop:
            _require_layer_drop_keywords(model)
        blocks = []
        if self.options.activation_checkpointing is not None:
            blocks = modules.find_blocks(model, self.options.blocks, least=1)
            if not blocks:
                raise UsageError("activation_checkpointing found no blocks: name their classes in blocks=.")
        optimizer = None if optimizer is None else build_optimizer(optimizer, model.to(self.device))
        modules.broadcast_weights(model, self._replicas)  # DeepSpeed leaves out the buffers
        if "activation_checkpointing" in self.config:
            self._deepspeed.checkpointing.configure(self._groups, deepspeed_config=self.config)
        for block in blocks:
            block.forward = partial(_recomputed, self._deepspeed.checkpointing, block, block.forward)
        for module in model.modules():
            if self._dtype and isinstance(module, modules.BATCH_NORMS):
                module.to(self._dtype)  # DeepSpeed casts the weights only, and the statistics must match
        precision.cast_around_forward(model, self._dtype)
        config = copy.deepcopy(self.config)
        if self._stage:  # the default bucket takes 2 GB, however small the model is
            size = sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters())
            config["zero_optimization"].setdefault("reduce_bucket_size", min(2 * size + 1024, 500_000_000))
        engine, *_ = self._deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            model_parameters=list(model.parameters()),
            config=config,
            mpu=self._groups,
        )
        if self._layer_drop:
            engine.register_forward_pre_hook(partial(_pass_theta, self._layer_drop), with_kwargs=True)
        # ZeRO's wrapper is no torch optimizer, so a scheduler would refuse it. They share their groups.
        return engine, engine.basic_optimizer

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        if self._stage >= 2:
            raise UsageError(
                f"ZeRO stage {self._stage} must exchange every batch's gradients, so it has no no_sync(): "
                "use gradient_accumulation_steps."
            )
        nested = self._paused
        with super().no_sync(), nullcontext() if nested else self.model.no_sync():
            yield

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self.model.backward(loss.reshape(()), retain_graph=retain_graph)

    def _step(self, last: bool) -> None:
        if last and self.config["gradient_clipping"] and self._stage == 0 and self._dtype is None:
            norms = [each.grad.norm() for each in self._parameters.values() if each.grad is not None]
            self.grad_norm = torch.stack(norms).norm()  # DeepSpeed clips, but does not keep the norm
        self.model.step()
        if last and self.config["gradient_clipping"] and self.model.get_global_grad_norm() is not None:
            self.grad_norm = torch.as_tensor(self.model.get_global_grad_norm(), dtype=torch.float32)

    def _discard(self) -> None:
        drop_unfinished_step(self.model)

    def _whole_copy(self, value: Any) -> Any:
        with self._deepspeed.zero.GatheredParameters([value], enabled=hasattr(value, "ds_id")):
            return super()._whole_copy(value)

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(getattr(each, "ds_shape", each.shape)) for name, each in self._parameters.items()}

    def _write(self, folder: Path) -> dict[str, Any]:
        self.model.save_checkpoint(str(folder), _TAG, client_state={}, save_latest=False)
        return {"zero_stage": self._stage, "shapes": self._shapes()}

    def _read(self, saved: checkpoint.Saved) -> None:
        where, facts = f"The checkpoint in {saved.folder.parent}", saved.facts
        if facts.get("zero_stage") != self._stage or facts["world_size"] != self.world_size:
            raise UsageError(
                f"{where} is of ZeRO stage {facts.get('zero_stage')} on {facts['world_size']} rank(s), and "
                f"this is stage {self._stage} on {self.world_size}: DeepSpeed resumes only with the same."
            )
        if facts.get("shapes") != self._shapes():
            raise UsageError(f"{where} is of another model: build the same model.")
        self.reset()
        self.model.load_checkpoint(str(saved.folder), _TAG)

    def _release(self) -> None:
        if self.model is not None:
            self.model.destroy()
        super()._release()


class _Groups:
    """The parallel groups, under the names by which DeepSpeed asks Megatron for them."""

    get_data_parallel_group = staticmethod(lambda: mesh.group(mesh.REPLICAS))
    get_data_parallel_rank = staticmethod(lambda: dist.get_rank(mesh.group(mesh.REPLICAS)))
    get_data_parallel_world_size = staticmethod(lambda: dist.get_world_size(mesh.group(mesh.REPLICAS)))
    get_model_parallel_group = staticmethod(lambda: mesh.group("tp"))
    get_model_parallel_rank = staticmethod(lambda: dist.get_rank(mesh.group("tp")))
    get_model_parallel_world_size = staticmethod(lambda: mesh.layout().size("tp"))


def _recomputed(checkpointing: Any, block: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    # The reentrant form would silently give no gradients to a block whose inputs need none.
    return checkpointing.non_reentrant_checkpoint(partial(forward, **kwargs), *args)


def _read_layer_drop(settings: dict[str, Any]) -> dict[str, float] | None:
    """DeepSpeed 0.20 has lost its schedule for progressive layer drop, so the backend keeps it."""
    unknown = set(settings) - {"enabled", "theta", "gamma"}
    if unknown:
        raise UsageError(f"progressive_layer_drop takes theta and gamma, not {', '.join(sorted(unknown))}.")
    if not settings.get("enabled"):
        return None
    theta = positive_number(settings.get("theta", 0.5), "theta")
    if theta > 1:
        raise UsageError(f"theta is the share of layers to keep, so at most 1, not {theta:g}.")
    return {"theta": theta, "gamma": positive_number(settings.get("gamma", 0.001), "gamma")}


def _require_layer_drop_keywords(model: nn.Module) -> None:
    try:
        inspect.signature(model.forward).bind_partial(progressive_layer_drop=True, pld_theta=1.0)
    except TypeError:
        raise UsageError(
            "With progressive_layer_drop the model drops its own layers: its forward must take the "
            "keywords progressive_layer_drop and pld_theta."
        ) from None


def _pass_theta(schedule: dict[str, float], engine: Any, args: Any, kwargs: dict) -> tuple[Any, dict]:
    if not engine.module.training:
        return args, kwargs
    theta, gamma = schedule["theta"], schedule["gamma"]
    keep = (1 - theta) * math.exp(-gamma * engine.global_steps) + theta
    return args, {**kwargs, "progressive_layer_drop": True, "pld_theta": keep}
