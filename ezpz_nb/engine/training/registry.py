"""Knows the live DDP models, optimizers, schedulers and gradient scalers, and counts optimizer steps.

Objects are noted as they are made, because finding them with the garbage collector takes most of a second.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


@dataclass
class Steps:
    """How many steps an optimizer has begun, and finished, in this cell."""

    begun: int = 0
    done: int = 0

    @property
    def torn(self) -> bool:
        return self.begun != self.done


class TrainingRegistry:
    def __init__(self) -> None:
        self.steps: WeakKeyDictionary[Any, Steps] = WeakKeyDictionary()  # in the latest cell
        self._cell = 0
        self._made: Counter[type] = Counter()
        self._births: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()

    def watch(self) -> None:
        for family in (DistributedDataParallel, Optimizer, LRScheduler, GradScaler):
            self._watch(family)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def begin(self, cell: int) -> None:
        self._cell = cell
        self._made.clear()
        self.steps.clear()

    def living(self, family: type) -> list[Any]:
        """Return the family's objects, oldest first."""
        return [item for item in list(self._births) if isinstance(item, family)]

    def label(self, item: Any) -> str:
        """Name an object so that its twins, made by the same code on other ranks, get the same name."""
        cell, ordinal = self._births[item]
        return f"{type(item).__name__}:{cell}:{ordinal}"

    def label_among(self, items: list[Any]) -> dict[str, Any]:
        """Label objects by their order in `items`, so that unrelated ones on some ranks do not count."""
        labelled, seen = {}, Counter[str]()
        for item in items:
            stem = self.label(item).rpartition(":")[0]
            labelled[f"{stem}:{seen[stem]}"] = item
            seen[stem] += 1
        return labelled

    def _watch(self, family: Any) -> None:
        @functools.wraps(family.__init__)  # so that help shows the real arguments
        def new(cls: type, *_: Any, **__: Any) -> Any:
            item: Any = object.__new__(cls)
            if cls.__hash__ is object.__hash__:
                self._births[item] = (self._cell, self._made[family])
                self._made[family] += 1
            return item

        family.__new__ = staticmethod(new)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self._births:
            self.steps.setdefault(optimizer, Steps()).begun += 1

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self.steps:
            self.steps[optimizer].done += 1
