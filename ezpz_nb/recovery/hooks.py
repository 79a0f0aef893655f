"""Puts the hooks into torch through which the registry learns of objects and of their updates.

A class that a cell defines is pickled with its hooks, so each hook only calls a function of a module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler, swa_utils

from ezpz_nb.compat import c10d, compiling, ddp, pipelining
from ezpz_nb.recovery import deepspeed_private, parts, updates
from ezpz_nb.recovery.registry import call_site, registry

Hook = Callable[..., Any]  # called with the method, the object and the arguments
_FSDP1 = ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")


def install() -> None:
    registry.on = True
    compiling.watch()
    ddp.watch_hooks()
    for method in ("__init__", "__setstate__"):
        wrap_method(DistributedDataParallel, method, _replicate)
    _watch(torch.optim.Optimizer, parts.Optimizer, step=updates.optimizer_step)
    for family in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        _watch(family, parts.Scheduler, step=updates.scheduler_step)
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    _watch(scaler, parts.Scaler, step=updates.scaler_step, update=updates.plain)
    _watch(swa_utils.AveragedModel, parts.Average, update_parameters=updates.average)
    _watch_later(_FSDP1, parts.FullySharded)
    _watch_later(pipelining.STAGES, parts.Stage)
    _watch_later(pipelining.SCHEDULES, parts.Schedule)
    _watch_later(deepspeed_private.ENGINES, parts.Engine, **{deepspeed_private.UPDATE: updates.plain})


def _watch_later(family: tuple[str, str], kind: type[parts.Part], **hooks: Hook) -> None:
    """For the modules that take seconds to import. `family` is a module's name and a class's."""
    module, name = family

    def watch(imported: Any) -> None:
        if hasattr(imported, name):
            _watch(getattr(imported, name), kind, **hooks)

    wrapt.register_post_import_hook(watch, module)


def _watch(family: Any, kind: type[parts.Part], **hooks: Hook) -> None:
    # Not __init__, which copies and some subclasses never call.
    @functools.wraps(family.__init__)  # so that help shows the real arguments
    def new(cls: type, *_: Any, **__: Any) -> Any:
        item: Any = object.__new__(cls)
        registry.add(item, kind, call_site())
        for name, hook in hooks.items():
            wrap_method(cls, name, hook)
        if hooks:
            updates.hide_from_compiler()
        return item

    family.__new__ = staticmethod(new)


def wrap_method(cls: Any, name: str, hook: Hook) -> None:
    method = getattr(cls, name, None)
    if method is None or hasattr(method, "ezpz_nb_hook"):
        return

    @functools.wraps(method)
    def hooked(self: Any, *arguments: Any, **options: Any) -> Any:
        return hook(method, self, *arguments, **options)

    vars(hooked)["ezpz_nb_hook"] = True
    setattr(cls, name, hooked)


def _replicate(method: Hook, model: Any, /, *arguments: Any, **options: Any) -> None:
    """A group's members make its DDP models in one order, whatever else some of them make in between."""
    c10d.pass_on(method, model, *arguments, **options)
    group = next((name for name, each in c10d.groups().items() if each is model.process_group), "")
    registry.add(model, parts.Replicated, registry.count(f"{group}:{method.__name__}"))
