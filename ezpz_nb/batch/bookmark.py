"""On a rank: puts the running cell's place and its default run into snapshots, and takes them up again."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ezpz_nb.batch import loops
from ezpz_nb.history import History, resuming
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.names import Names
from ezpz_nb.recovery.registry import registry
from ezpz_nb.system.shell import current_shell

_VARIABLE = "_ezpz_bookmark"


class StartedOver(EzpzError):
    """The cell that was cut off did not go on from where it was."""

    def __init__(self, how: str) -> None:
        super().__init__(
            f"This cell started over instead of going on: {how}. So it was stopped, and no more jobs are "
            "run. Make the model, the optimizer and the counter in an earlier cell, begin the loop from "
            "the counter, as in `while step < steps:`, and take batches from a loader with a state_dict, "
            "such as a backend's."
        )


@dataclass
class Bookmark:
    """A variable like any other, which says where the rank is whenever it is pickled."""

    first: loops.Place | None = None
    saved: loops.Place | None = None
    default_run: Any = None
    has_own_optimizer: bool = False  # one that the cell made before its first log, and still has
    iterators: tuple[str, ...] = ()  # the variables that hold one, as after `batches = iter(loader)`

    def __reduce__(self) -> tuple[Any, ...]:
        return Bookmark, _watch.mark() if _watch else ()


class _Watch:
    """Stands before the engine's hook on each logged step, in which snapshots are taken."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._next = namespace, service.step_hook
        self._cell = -1
        self._first: loops.Place | None = None
        self._step: int | None = None  # while it is being logged
        self._optimizers: list[parts.Optimizer] = []  # that the cell had made by its first log
        self._older: list[parts.Optimizer] = []  # than the cell
        self._resumed: _Resumed | None = None
        current_shell().events.register("pre_run_cell", self._before_cell)
        current_shell().events.register("post_run_cell", self._after_cell)

    def __call__(self, step: int) -> None:
        if threading.current_thread() is threading.main_thread():
            if self._cell != service.cell:
                self._cell = service.cell
                self._on_first_log(loops.place_of(sys._getframe(), step))
            if self._resumed and self._resumed.cell == service.cell and self._resumed.mistake:
                raise StartedOver(self._resumed.mistake)  # at every log, in case the loop catches it
            self._step = step
        try:
            if self._next:
                self._next(step)
        finally:
            if threading.current_thread() is threading.main_thread():
                self._step = None

    def mark(self) -> tuple[Any, ...]:
        if self._step is None:
            return ()
        return (
            *(self._first, loops.place_of(sys._getframe(), self._step), resuming.save_default()),
            any(each.item is not None for each in self._optimizers),
            tuple(name for name, each in list(self._namespace.items()) if _is_iterator(each)),
        )

    def resume(self) -> None:
        self._resumed = _Resumed(self._namespace)
        resuming.continue_default(self._resumed.bookmark.default_run)

    def _before_cell(self, *_: object) -> None:
        self._older = registry.living(parts.Optimizer)

    def _new_optimizers(self) -> list[parts.Optimizer]:
        return [each for each in registry.living(parts.Optimizer) if each not in self._older]

    def _on_first_log(self, now: loops.Place) -> None:
        self._first, self._optimizers = now, self._new_optimizers()
        if self._resumed and self._resumed.cell == service.cell:
            self._first = self._resumed.bookmark.first or now
            self._resumed.check(now, self._optimizers)

    def _after_cell(self, result: Any) -> None:
        """The cell may have caught the error, or have ended without logging again."""
        resumed = self._resumed
        if resumed and resumed.cell == service.cell:
            self._resumed = None
            if self._cell != service.cell and result.success:
                resumed.check(None, self._new_optimizers())
            if resumed.mistake and result.success:
                result.error_in_exec = StartedOver(resumed.mistake)


class _Resumed:
    """Compares the cell that was cut off with what its snapshot had, just after that was restored."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.cell, self.mistake = service.cell + 1, ""
        self.bookmark: Bookmark = namespace[_VARIABLE]
        self._namespace = namespace
        self._iterators = {name: namespace.get(name) for name in self.bookmark.iterators}
        self._stateful = [name for name, value in namespace.items() if _state_of(value)]
        self._histories = {name: id(each) for name, each in namespace.items() if type(each) is History}
        self._restored: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        for each in (each for name in self._stateful for each in _state_of(namespace[name])):
            with contextlib.suppress(TypeError):
                self._restored[id(each)] = each

    def check(self, now: loops.Place | None, new_optimizers: list[parts.Optimizer]) -> None:
        first, saved, namespace = self.bookmark.first, self.bookmark.saved, self._namespace
        if not (first and saved):
            return
        anew = [f"`{name}`" for name in self._stateful if self._is_new(namespace.get(name))]
        anew += [f"`{name}`" for name, old in self._iterators.items() if namespace.get(name) is not old]
        if self.bookmark.has_own_optimizer:
            anew += [Names(namespace).of(each.item) for each in new_optimizers]
        self.mistake = loops.what_is_repeated(first, saved, now) if now else ""
        if anew and not self.mistake:
            self.mistake = f"it made {', '.join(dict.fromkeys(anew))} anew"
        for name in (name for name, old in self._histories.items() if id(namespace.get(name)) != old):
            print(f"This cell made `{name}` anew, so its metrics go on in another run.", file=sys.stderr)

    def _is_new(self, value: Any) -> bool:
        return any(
            id(each) not in self._restored for each in _state_of(value) if hasattr(each, "__weakref__")
        )


def _state_of(value: Any) -> list[Any]:
    """The objects that carry a value's training state. A model keeps them when it is wrapped again."""
    if issubclass(type(value), torch.nn.Module):
        return [each for each in value.parameters() if each.requires_grad] if vars(value) else []
    return [value] if hasattr(type(value), "state_dict") else []


def _is_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


_watch: _Watch | None = None


def install(namespace: dict[str, Any], resume: bool) -> None:
    """With `resume`, the next cell is the one that the restored snapshot was taken in."""
    global _watch
    if _watch is None:
        service.step_hook = _watch = _Watch(namespace)
    namespace.setdefault(_VARIABLE, Bookmark())
    if resume:
        _watch.resume()
