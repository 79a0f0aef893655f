"""Keeps a failed cell's frames for the debugger, unless the next cell needs the memory that they hold."""

from __future__ import annotations

import contextlib
import gc
import inspect
import re
import threading
import traceback
from types import FrameType

from ezpz_nb.engine.execution import failures
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.tracebacks import linked
from ezpz_nb.engine.groups.tracking import Unwatched
from ezpz_nb.protocol.errors import UsageError

_DEBUG_CELL = "get_ipython().post_mortem()"  # what %ezpz_debug runs
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NO_MEMORY = re.compile(
    r"MemoryError|out.of.\w*.?memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)


def _frames(error: BaseException | None) -> set[FrameType]:
    return {frame for link in linked(error) for frame, _ in traceback.walk_tb(link.__traceback__)}


def _drop_locals(frames: set[FrameType]) -> None:
    # Not left to the garbage collector: under it, a DataLoader's iterator waits 5 s for each worker.
    for frame in frames:
        if not frame.f_code.co_flags & _RESUMABLE:  # clearing would close one that is still in use
            with contextlib.suppress(RuntimeError):  # it is running
                frame.clear()
                frame.f_locals  # noqa: B018 (before Python 3.13 this is a copy, which reading renews)


def _is_out_of_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__}: {failures.message_of(error)}"
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(text))


class Aftermath:
    def __init__(self, shell: ZMQRankShell, groups: Unwatched) -> None:
        self._shell = shell
        self._groups = groups
        self._error: BaseException | None = None
        self._why_freed = ""
        self._debugging = False

    def before_cell(self, source: str) -> None:
        self._debugging = source.strip() == _DEBUG_CELL
        if self._error is not None and self._why_freed and not self._debugging:
            self.free(self._why_freed)
            gc.collect()

    def after_cell(self, error: BaseException | None) -> None:
        if error is not None and not self._debugging:
            if replaced := _frames(self._error) - _frames(error):  # on a thread, since a finalizer may wait
                threading.Thread(target=_drop_locals, args=(replaced,), daemon=True).start()
            self._error, self._why_freed = error, self._why_free(error)

    def to_debug(self) -> BaseException | None:
        if self._error is None and self._why_freed:
            raise UsageError(
                f"This rank {self._why_freed}, so its frames were freed. "
                "Run %ezpz_debug straight after the error."
            )
        return self._error

    def free(self, why: str) -> None:
        """`why` completes "This rank ..." for whoever opens the debugger later."""
        error, self._error = self._error, None
        if error is not None:
            self._why_freed = why
            _drop_locals(_frames(error))
            for link in linked(error):  # a future or a variable may hold the error itself
                link.__traceback__ = None
            self._shell.forget_error()

    def _why_free(self, error: BaseException) -> str:
        if any(map(_is_out_of_memory, linked(error))):
            return "ran out of memory"
        # The rank that it waited for may have run out, and then this one is as full. It is not told which.
        # On an accelerator it is cut off by an interrupt.
        kind = failures.kind_of(error)
        if kind == "communication" or (kind == "interrupt" and self._groups.any_asynchronous()):
            return "was cut off while others failed or stopped"
        return ""
