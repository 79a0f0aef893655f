"""Gathers the loss, the learning rate and the gradient norm of each update, without waiting for a device.

A value on the CPU is read at once. One on a device is copied there, and the metrics' thread reads it later.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt

from ezpz_nb.compat import autograd
from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import accelerator
from ezpz_nb.engine import stacks
from ezpz_nb.engine.training.failing import never_raises
from ezpz_nb.frameworks.hooking import when_imported
from ezpz_nb.history import automatic
from ezpz_nb.history.automatic import AutomaticRun, Current, Update
from ezpz_nb.loops.frames import is_function, is_users, variables_of
from ezpz_nb.loops.hooks import hooks
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry

_LONGEST_LIST_OF_OPTIMIZERS = 8


def _copy_of_scalar(value: Any) -> Any:
    """Return a float, a tensor on a device, or None for what is no number that this rank has whole."""
    if not isinstance(value, torch.Tensor):
        return float(value) if isinstance(value, numbers.Real) else None
    if is_dtensor(value):
        dtensor: Any = value
        if not all(each.is_replicate() for each in dtensor.placements):
            return None
        value = dtensor.detach().to_local()
        value = value.wait() if hasattr(value, "wait") else value  # this orders streams, and does not block
    if type(value) is not torch.Tensor or value.numel() != 1 or value.is_meta or value.is_complex():
        return None
    with autograd.unwatched():
        if value.is_cpu:
            return value.item()
        return value.detach().reshape(()).to(torch.float32, copy=True)


class _LossSum:
    """The losses of an accumulation. The sum is None if any of them is not known."""

    def __init__(self) -> None:
        self.passes = 0
        self.value: Any = None

    def add(self, loss: Any) -> None:
        if not self.passes:
            self.value = loss
        elif self.value is None or loss is None or _device_of(loss) != _device_of(self.value):
            self.value = None
        else:
            with autograd.unwatched():
                self.value = self.value + loss
        self.passes += 1


def _device_of(value: Any) -> torch.device | None:
    return getattr(value, "device", None)


def _users_variables() -> Iterator[tuple[Any, Any]]:
    """Yield the names and values that the user's code can see, from the outermost frame inwards."""
    frames = [frame for frame in stacks.outwards(sys._getframe()) if is_users(frame)]
    for frame in reversed(frames):
        for name, value in (variables_of(frame) if is_function(frame) else dict(frame.f_globals)).items():
            yield name, value
            if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_LIST_OF_OPTIMIZERS:
                items = value.items() if type(value) is dict else enumerate(value)
                yield from ((f"{name}[{key}]", item) for key, item in items if type(key) in (int, str))


def _call_after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Call `hook` with the result and the arguments of a function or method, except in compiled code."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        result = pass_on(original, *arguments, **options)
        if not hooks.is_off():
            hook(result, *arguments, **options)
        return result

    setattr(owner, name, hooked)
    if inspect.ismodule(owner):  # pickle looks for a function in the module that defines it
        setattr(sys.modules[original.__module__], original.__name__, hooked)


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.begin_cell()

    def install(self) -> None:
        tracker.on_backward = self.note_backward
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            _call_after(owner, "zero_grad", lambda _, item, *__, **___: self.note_clearing(item))
        _call_after(torch.nn.utils, "clip_grad_norm_", self._note_returned_norm)
        if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
            _call_after(torch.nn.utils, "clip_grads_with_norm_", self._note_given_norm)
        when_imported(
            "torch.distributed.fsdp",
            "FullyShardedDataParallel",
            lambda cls: _call_after(cls, "clip_grad_norm_", self._note_returned_norm),
        )
        wrapt.register_post_import_hook(
            lambda module: _call_after(module, "clip_by_norm", self._note_returned_norm),
            "ezpz_nb.backends.clipping",
        )
        wrapt.register_post_import_hook(self._hide_from_compiler, "torch._dynamo")

    @staticmethod
    def _hide_from_compiler(_: Any) -> None:
        for name in ("note_clearing", "note_norm"):
            setattr(Recorder, name, torch.compiler.disable(getattr(Recorder, name)))

    def _note_returned_norm(self, norm: Any, *_: Any, **__: Any) -> None:
        self.note_norm(norm)

    def _note_given_norm(
        self, _: None, parameters: Any, max_norm: Any, total_norm: Any, *__: Any, **___: Any
    ) -> None:
        self.note_norm(total_norm)

    def begin_cell(self) -> None:
        Current.run = AutomaticRun()
        self._is_enabled: bool | None = None  # read when the cell begins to train, since it may set that
        self._has_logged = False  # since the latest update
        self._has_updated = False
        self._names: weakref.WeakKeyDictionary[parts.Part, str] = weakref.WeakKeyDictionary()
        self._stepped_at: dict[str, float] = {}
        self._loss_scale = 1.0
        self._begin_accumulation()

    def _begin_accumulation(self) -> None:
        self._losses = _LossSum()
        self._losses_since_clearing: dict[parts.Part, _LossSum] = {}  # for optimizers that were cleared
        self._norms: list[Any] = []
        self._latest_norm: Any = None

    @property
    def _is_recording(self) -> bool:
        if not tracker.is_on or Current.run.is_replaced or accelerator.is_capturing(self._device):
            return False
        if self._is_enabled is None:
            self._is_enabled = automatic.is_enabled()
        return self._is_enabled

    def note_own_logging(self) -> None:
        self._has_logged = True

    @never_raises
    def note_backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        # With gradients given, the tensors are no loss, but for example a pipeline stage's outputs.
        gradients = grad_tensors if isinstance(grad_tensors, (list, tuple)) else [grad_tensors]
        if not self._is_recording or any(each is not None for each in gradients):
            return
        if tracker.has_gradients and not self._losses.passes and not self._has_updated:
            self._losses.add(None)  # the cell has been resumed in the middle of an accumulation
        self._norms = []
        for tensor in tensors if isinstance(tensors, (list, tuple)) else [tensors]:
            loss = _copy_of_scalar(tensor)
            for total in (self._losses, *self._losses_since_clearing.values()):
                total.add(loss)

    @never_raises
    def note_clearing(self, item: Any) -> None:
        """The losses so far do not count towards the next update of an optimizer that has been cleared."""
        if not self._losses.passes or not tracker.is_on:
            return
        part = registry.optimizer_of(item) if isinstance(item, torch.nn.Module) else registry.find(item)
        if part is not None:
            self._losses_since_clearing[part.outermost] = _LossSum()

    @never_raises
    def note_norm(self, norm: Any) -> None:
        # One clipping function may call another, with the same norm.
        if self._is_recording and len(self._norms) < 2 and norm is not self._latest_norm:
            self._latest_norm = norm
            self._norms.append(_copy_of_scalar(norm))

    @never_raises
    def before_update(self, part: parts.Part) -> None:
        # DeepSpeed scales the loss itself, and its step changes the scale.
        is_engine = isinstance(part, parts.ModelWithOptimizer)
        self._loss_scale = getattr(_optimizer_of(part), "loss_scale", 1.0) if is_engine else 1.0

    @never_raises
    def after_update(self, part: parts.Part, was_taken: bool = True) -> None:
        """An update is not taken if a repair has given this rank its result already."""
        if not isinstance(part, parts.Optimizer) or not self._is_recording:
            return
        has_logged, self._has_logged = self._has_logged, False
        self._has_updated = True
        if has_logged and Current.run.has_begun:
            Current.run.give_way()
        else:
            Current.run.add(self._describe(part, was_taken))
        self._begin_accumulation()

    def _describe(self, part: parts.Optimizer, was_taken: bool) -> Update:
        name = self._names.get(part) or self._name(part)
        now = time.monotonic()
        previous, self._stepped_at[name] = self._stepped_at.get(name), now
        losses = self._losses_since_clearing.get(part, self._losses)
        groups = getattr(_optimizer_of(part), "param_groups", None) or [{}]
        return Update(
            name,
            follows_backward=losses.passes > 0,
            loss=self._unscale(losses.value, part) if was_taken else None,
            lr=_copy_of_scalar(groups[0].get("lr")),
            # Several norms are those of parts of the model, or of several optimizers.
            grad_norm=self._norms[0] if was_taken and len(self._norms) == 1 else None,
            seconds=None if previous is None else now - previous,
            time=time.time(),
        )

    def _unscale(self, loss: Any, part: parts.Optimizer) -> Any:
        if loss is None:
            return None
        scale = self._loss_scale
        with autograd.unwatched():
            for scaler in registry.living(parts.Scaler):
                if scaler.optimizer is not None and scaler.optimizer.outermost is part:
                    # Unlike get_scale(), this does not wait for the device.
                    scale = _copy_of_scalar(scaler.item.scale(torch.ones((), device=_device_of(loss))))
            return loss if type(scale) is float and scale == 1 else loss / scale

    def _name(self, part: parts.Optimizer) -> str:
        """Name an optimizer after its variable, or else after its class."""
        item = part.item
        names = [
            name
            for name, value in _users_variables()
            if value is item and type(name) is str and not name.startswith("_")
        ]
        name = names[0] if names else type(item).__name__
        in_use = {each for other, each in self._names.items() if other.item is not None}
        number = 1
        while (numbered := name if number == 1 else f"{name}{number}") in in_use:
            number += 1
        self._names[part] = numbered
        return numbered


def _optimizer_of(part: parts.Part) -> Any:
    return part.adapter.optimizer() if isinstance(part, parts.ModelWithOptimizer) else part.item
