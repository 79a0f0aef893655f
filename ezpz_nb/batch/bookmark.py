"""On a rank: puts the running cell's place and its default run into snapshots, and takes them up again."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from ezpz_nb.batch import loops
from ezpz_nb.history import History, resuming
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.protocol.errors import EzpzError

_VARIABLE = "_ezpz_bookmark"


class StartedOver(EzpzError):
    """The cell that was cut off began from the top of its loop."""


@dataclass
class Bookmark:
    """A variable like any other, which says where the rank is whenever it is pickled."""

    first: loops.Place | None = None
    saved: loops.Place | None = None
    default_run: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bookmark, _watch.mark() if _watch else ()


class _Watch:
    """Stands before the engine's hook on each logged step, in which snapshots are taken."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._next = namespace, service.step_hook
        self._cell = -1
        self._first: loops.Place | None = None
        self._step: int | None = None  # while it is being logged
        self._resuming: tuple[int, Bookmark] | None = None  # with the number of the cell that is to go on
        self._restored: dict[str, weakref.ref[Any]] = {}

    def __call__(self, step: int) -> None:
        if threading.current_thread() is threading.main_thread():
            if self._cell != service.cell:
                self._cell = service.cell
                self._on_first_log(loops.place_of(sys._getframe(), step))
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
        return self._first, loops.place_of(sys._getframe(), self._step), resuming.save_default()

    def resume(self) -> None:
        bookmark = self._namespace[_VARIABLE]
        self._resuming = service.cell + 1, bookmark
        resuming.continue_default(bookmark.default_run)
        for name, value in self._namespace.items():
            if hasattr(type(value), "state_dict") or isinstance(value, History):
                with contextlib.suppress(TypeError):
                    self._restored[name] = weakref.ref(value)

    def _on_first_log(self, now: loops.Place) -> None:
        (cell, bookmark), self._resuming = self._resuming or (-1, Bookmark()), None
        self._first = now
        if cell != service.cell or not (bookmark.first and bookmark.saved):
            return
        self._first, verdict = bookmark.first, loops.judge(bookmark.first, bookmark.saved, now)
        if verdict.starts_over:
            raise StartedOver(
                f"This cell started over instead of going on: {verdict.text}. So it was stopped, and no "
                "more jobs are run. Set the counter in an earlier cell, and begin the loop from it, as in "
                "`while step < steps:`."
            )
        anew = [f"`{name}`" for name, old in self._restored.items() if old() is not self._namespace.get(name)]
        if verdict.text:
            print(verdict.text, file=sys.stderr)
        if anew:
            print(
                f"This cell made {', '.join(anew)} anew, in place of what the snapshot had. Make them in an "
                "earlier cell if they are to go on.",
                file=sys.stderr,
            )


_watch: _Watch | None = None


def install(namespace: dict[str, Any], resume: bool) -> None:
    """With `resume`, the next cell is the one that the restored snapshot was taken in."""
    global _watch
    if _watch is None:
        service.step_hook = _watch = _Watch(namespace)
    namespace.setdefault(_VARIABLE, Bookmark())
    if resume:
        _watch.resume()
