"""Retains a failed cell's frames for the debugger, unless the next cell needs the memory that they hold."""

from __future__ import annotations

import contextlib
import gc
import inspect
import threading
import traceback
from types import FrameType

from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution import failures
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.tracebacks import entries, linked
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.inspection.nan.findings import NotFiniteError
from ezpz_nb.protocol.errors import UsageError

_DEBUG_CELL = "get_ipython().post_mortem()"  # what %ezpz_debug runs
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _frames(error: BaseException | None) -> set[FrameType]:
    return {frame for link in linked(error) for frame, _ in traceback.walk_tb(link.__traceback__)}


def _drop_locals(frames: set[FrameType]) -> None:
    # If the garbage collector freed them, a DataLoader's iterator would wait 5 s for each worker.
    for frame in frames:
        if frame.f_code.co_flags & _RESUMABLE:  # clear() would close a generator that may still be in use
            continue
        with contextlib.suppress(RuntimeError):  # the frame is still running
            frame.clear()
            frame.f_locals  # noqa: B018 (before Python 3.13 this is a copy, and reading it refreshes it)


class FailedCell:
    """The error of the latest failed cell, with its frames."""

    def __init__(self, shell: ZMQRankShell, groups: Groups) -> None:
        self._shell = shell
        self._groups = groups
        self._error: BaseException | None = None
        self._why_freed = ""
        self._debugging = False

    def before_cell(self, source: str) -> None:
        self._debugging = source.strip() == _DEBUG_CELL
        self._end_in_forward_pass()
        if self._error is not None and self._why_freed and not self._debugging:
            self.free(self._why_freed)
            gc.collect()

    def _end_in_forward_pass(self) -> None:
        """For a NaN in a backward pass, make any debugger open at the forward line that the message names.

        This waits for the next cell, since the report and the place to go on from need the real frames.
        """
        error = self._error
        if isinstance(error, NotFiniteError) and error.forward_frame and error.__traceback__:
            *_, last = entries(error.__traceback__)
            last.tb_next, error.forward_frame = error.forward_frame(), None
            self._shell.InteractiveTB.tb = None  # an older IPython's %debug would prefer this shortened copy

    def after_cell(self, error: BaseException | None) -> None:
        if error is None or self._debugging:
            return
        if replaced := _frames(self._error) - _frames(error):
            # This gets a thread, because a finalizer of one of the locals may block.
            threading.Thread(target=_drop_locals, args=(replaced,), daemon=True).start()
        self._error = error
        self._why_freed = self.reason_to_free(error)

    def frames(self) -> stacks.Frames:
        return stacks.users_part(traceback.walk_tb(self._error.__traceback__)) if self._error else []

    def to_debug(self) -> BaseException | None:
        if self._error is None and self._why_freed:
            raise UsageError(
                f"This rank {self._why_freed}, so its frames were freed. "
                "Run %ezpz_debug straight after the error."
            )
        return self._error

    def free(self, why: str) -> None:
        """Free the error's frames. `why` completes the sentence "This rank ..." in %ezpz_debug's error."""
        error, self._error = self._error, None
        if error is not None:
            self._why_freed = why
            _drop_locals(_frames(error))
            for link in linked(error):  # a future or a variable may hold the error itself
                link.__traceback__ = None
            self._shell.forget_error()

    def reason_to_free(self, error: BaseException) -> str:
        """Say why the frames must be freed before the next cell, or return "" if they can stay."""
        if any(map(failures.is_out_of_memory, linked(error))):
            return "ran out of memory"
        # A rank is not told why its peer failed. If the peer ran out of memory, this rank is probably as
        # full. On an accelerator, a peer's failure reaches this rank as an interrupt.
        kind = failures.kind_of(error)
        if kind == "communication" or (kind == "interrupt" and self._groups.any_asynchronous()):
            return "was cut off while others failed or stopped"
        return ""
