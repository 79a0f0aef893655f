"""Wraps a method of a package when, and if, the user imports that."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import wrapt

from ezpz_nb.recovery.hooks import Hook, wrap_method
from ezpz_nb.recovery.registry import keep_in_sync, registry


def when_imported(module: str, class_name: str, **hooks: Hook) -> None:
    """Each hook is called with the method, the object and the arguments."""

    def wrap(imported: Any) -> None:
        for name, hook in hooks.items():
            wrap_method(getattr(imported, class_name, None), name, hook)

    wrapt.register_post_import_hook(wrap, module)


class StepCount:
    """A trainer's place in its loop. A checkpoint records it, so it must go with the copied weights."""

    described_as = "the trainer's step count"

    def __init__(self, trainer: Any, fields: Callable[[Any], list[tuple[Any, str]]]) -> None:
        self._fields = functools.partial(fields, weakref.proxy(trainer))

    def state_dict(self) -> list[Any]:
        return [getattr(owner, name) for owner, name in self._fields()]

    def load_state_dict(self, values: list[Any]) -> None:
        for (owner, name), value in zip(self._fields(), values):
            setattr(owner, name, value)


_counts: weakref.WeakKeyDictionary[Any, StepCount] = weakref.WeakKeyDictionary()


def keep_step_count(trainer: Any, fields: Callable[[Any], list[tuple[Any, str]]]) -> None:
    """`fields` lists the counters, each as an object and the name of its attribute."""
    _counts.clear()  # ranks differ in when they collect an earlier trainer
    if registry.on:
        _counts[trainer] = keep_in_sync(StepCount(trainer, fields))
