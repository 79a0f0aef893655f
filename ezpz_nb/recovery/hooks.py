"""Puts the hooks into torch through which the registry learns of objects and of their updates."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim import lr_scheduler, swa_utils

from ezpz_nb import frameworks
from ezpz_nb.frameworks import lookup, trainers
from ezpz_nb.frameworks.hooking import Hook, when_imported, wrap_method
from ezpz_nb.recovery import parts, updates
from ezpz_nb.recovery.registry import call_site, registry


def install() -> None:
    registry.on = True
    trainers.recovery = registry
    _track(torch.optim.Optimizer, parts.Optimizer, step=updates.optimizer_step)
    for scheduler in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        _track(scheduler, parts.Scheduler, step=updates.scheduler_step)
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    _track(scaler, parts.Scaler, step=updates.scaler_step, update=updates.plain)
    _track(swa_utils.AveragedModel, parts.Average, update_parameters=updates.average)
    lookup.for_each_adapter(_track_models_of)


def _track_models_of(adapter: type[frameworks.Adapter]) -> None:
    if issubclass(adapter, frameworks.ModelAdapter) and adapter.is_tracked:
        when_imported(adapter.package, adapter.class_name, functools.partial(_track_models, adapter))


def _track_models(adapter: type[frameworks.ModelAdapter], base: Any) -> None:
    kind = parts.class_for_model(adapter)
    if kind is parts.Replica:
        for method in ("__init__", "__setstate__"):
            wrap_method(base, method, updates.note_replica)
    elif adapter.update_method:
        _track(base, kind, **{adapter.update_method: updates.plain})
    else:
        _track(base, kind)


def _track(base: Any, kind: type[parts.Part], **hooks: Hook) -> None:
    """Note each instance of a class or of its subclasses, and wrap the methods that `hooks` names."""

    # This replaces __new__ and not __init__, which copies and some subclasses never call.
    @functools.wraps(base.__init__)  # so that help shows the real arguments
    def new(cls: type, *_: Any, **__: Any) -> Any:
        item: Any = object.__new__(cls)
        registry.add(item, kind, call_site())
        for name, hook in hooks.items():
            wrap_method(cls, name, hook)
        if hooks:
            updates.hide_from_compiler()
        return item

    base.__new__ = staticmethod(new)
