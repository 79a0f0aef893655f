"""Mixed precision inside a model's forward pass. The training loop still passes and gets float32."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import nn

from ezpz_nb.protocol.errors import UsageError


def low_dtype(precision: str | None, device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `precision` names, or None. Raises UsageError if the device lacks it."""
    if precision in (None, "float32"):
        return None
    dtype = getattr(torch, str(precision))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # autocast only warns, and then runs in float32
        try:
            torch.autocast(device.type, dtype)
        except (UserWarning, RuntimeError):
            raise UsageError(
                f"torch {torch.__version__} cannot run {precision} on this {device.type} device: "
                "choose another precision."
            ) from None
    return dtype


def loss_scaler(device: torch.device) -> Any:
    """Return a GradScaler. Without one, float16 gradients underflow."""
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type)
    if device.type != "cuda":
        raise UsageError(f"fp16 on {device.type} needs torch 2.3 or newer: upgrade torch, or use bf16.")
    return torch.cuda.amp.GradScaler()


def cast(value: Any, source: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """Convert the tensors of the `source` types, however they are nested."""
    if isinstance(value, torch.Tensor):
        return value.to(target) if value.dtype in source else value
    if isinstance(value, (list, tuple)):
        items = [cast(item, source, target) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = cast(item, source, target)
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for each in dataclasses.fields(value):
            object.__setattr__(record, each.name, cast(getattr(value, each.name), source, target))
        return record
    return value


class _Forward:
    """Replaces a module's `forward`. Unlike a closure, a class lets the model be copied and pickled."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, autocast_on: str | None) -> None:
        self.inner = module.forward
        self.overrode = "forward" in vars(module)
        self.dtype = dtype
        self.autocast_on = autocast_on

    @property
    def __wrapped__(self) -> Any:
        return self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.inner, args, kwargs)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.autocast_on:
            with torch.autocast(self.autocast_on, self.dtype):
                output = function(*args, **kwargs)
        else:
            args, kwargs = cast((args, kwargs), (torch.float32, torch.float64), self.dtype)
            output = function(*args, **kwargs)
        return cast(output, (self.dtype,), torch.float32)


def call_as_forward(module: nn.Module, method: Any, args: Any, kwargs: Any) -> Any:
    """Call another method of a module in the precision of its forward pass."""
    forward = vars(module).get("forward")
    return forward.call(method, args, kwargs) if isinstance(forward, _Forward) else method(*args, **kwargs)


def autocast_forward(module: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
    """Run the module under autocast. Its weights stay as they are."""
    restore_forward(module)
    if dtype is not None:
        module.forward = _Forward(module, dtype, device.type)


def cast_around_forward(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Cast a module's inputs to `dtype`, which its weights have, and its outputs back to float32."""
    restore_forward(module)
    if dtype is not None:
        module.forward = _Forward(module, dtype, None)


def restore_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, _Forward):
        del module.forward
        if forward.overrode:
            module.forward = forward.inner
