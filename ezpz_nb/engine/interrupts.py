"""Delivers Stop to the user's code, at a moment when it does the least harm."""

from __future__ import annotations

import contextlib
import gc
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import psutil

from ezpz_nb.compat import loaders
from ezpz_nb.compat.spellings import COMPILED_CALL_FILE, COMPILER_FILES
from ezpz_nb.engine import stacks
from ezpz_nb.loops.tracker import Tracker
from ezpz_nb.recovery.updates import status
from ezpz_nb.system import imports

# How long Stop waits for an exception handler or the engine's own code to end, or for a model's next pass.
_PATIENCE_SECONDS = 0.5
# A package whose import is cut short can stay broken until a restart. The first optimizer imports sympy.
_IMPORT_PATIENCE_SECONDS = 30.0
_GC_PATIENCE_SECONDS = 3.0
# Stop is raised at the end of these, where the cell can go on.
_NOTING_A_PLACE = {each.__code__ for each in (Tracker.top, Tracker.iterate_again, Tracker.fetched)}
_WORKER_COMMAND = re.compile(r"from multiprocessing\.\w+ import |torch_shm_manager")


def _in_forward_or_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("forward", "backward")


def _is_unsafe_to_interrupt(frame: FrameType) -> bool:
    # A `with` that is cut short on its way in or out never undoes its change, as in no_sync(). And in a
    # compiled call, Python is also called from C++ that expects no exception.
    code = frame.f_code
    if code in _NOTING_A_PLACE:
        return True
    return code.co_name in ("__enter__", "__exit__") or code.co_filename.endswith(COMPILED_CALL_FILE)


def _in_library_import(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    is_import = code.co_name == "<module>" and caller is not None and "importlib" in caller.f_code.co_filename
    is_loading_magic = code.co_name == "load_lazy"  # IPython tries only once to load a magic
    return (is_import or is_loading_magic) and bool(imports.INSTALLED.search(code.co_filename))


def _is_collecting_garbage() -> bool:
    """Detect a running collection: `gc.collect` does nothing while another one is under way."""
    before = gc.get_stats()[0]["collections"]
    gc.collect(0)
    return gc.get_stats()[0]["collections"] == before


class Interrupts:
    def __init__(self) -> None:
        self.armed = False  # set while the cell's code may be running
        self.awaiting = False  # set while the event loop runs a cell that awaits
        self.delivered = False
        self._requested_at: float | None = None
        self._forced = False
        self._deferred_until = 0.0  # the end of the update, import or compilation that Stop had to wait for
        self._postponed = 0
        self._cell = 0
        self._began = 0.0
        self._unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable

    def begin(self, cell: int) -> None:
        now = time.time()
        self._cell = cell
        self._began = now
        self._requested_at = None
        self.delivered = False
        self._forced = False

    def arm(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)  # an earlier cell may have replaced it
        self.armed = True

    def end(self) -> None:
        self.armed = False
        self._requested_at = None
        self._cell = 0

    def request(self, cell: int, force: bool = False) -> None:
        """Interrupt `cell` if it is running. Called on a side thread.

        Stop waits for an update that has begun, unless a second request sets `force`.
        """
        if force and cell == self._cell and self._requested_at is not None:
            self._forced = True
        if cell == self._cell and self._requested_at is None:
            self._requested_at = time.monotonic()
            self.delivered = False
            threading.Thread(target=self._signal_until_raised, args=(cell,), daemon=True).start()

    @property
    def pending(self) -> bool:
        return self._requested_at is not None and self.armed

    @property
    def _waits_for_update(self) -> bool:
        if not status.open:
            return False
        if not self._forced:
            return True
        # Even a forced Stop waits until the update itself has begun. The vote before it ends by itself, and
        # a rank that has agreed to an update must begin it.
        return not status.open[0].mid_update

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Delay Stop during a short piece of work that other ranks depend on."""
        self._postponed += 1
        try:
            yield
        finally:
            self._postponed -= 1

    def check(self) -> None:
        """Let Stop end a wait in the engine's own code, without the signal handler's delay."""
        if self.pending and threading.current_thread() is threading.main_thread():
            self._raise()

    def check_between_iterations(self) -> None:
        """As `check`, unless the cell has a handler of its own, which has to get the signal."""
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            self.check()

    def _signal_until_raised(self, cell: int) -> None:
        """Send SIGINT to the main thread again and again, until the handler finds a safe place to raise."""
        while self._cell == cell and self._requested_at is not None and self._waits_for_update:
            self._deferred_until = time.monotonic()
            time.sleep(0.001)
        children_interrupted = False
        while self._cell == cell and (requested_at := self._requested_at) is not None:
            if self._waits_for_update:
                time.sleep(0.001)
                continue
            # Before and after the cell's code, the signal could only reach a handler that some cell has left.
            if self.armed:
                if signal.getsignal(signal.SIGINT) != self._on_signal:
                    # The cell has installed its own handler, which should get the signal only once.
                    self._requested_at = None
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(0.01)
            if not children_interrupted and time.monotonic() - requested_at > _PATIENCE_SECONDS:
                children_interrupted = True
                self._interrupt_new_children()

    def _interrupt_new_children(self) -> None:
        # os.system() returns only when its command does. Workers, forked or spawned, are left alone.
        rank = psutil.Process()
        for child in rank.children():
            with contextlib.suppress(psutil.Error):
                is_fork = child.cmdline() == rank.cmdline()
                is_worker = is_fork or _WORKER_COMMAND.search(" ".join(child.cmdline()))
                if child.create_time() >= self._began - 1 and not is_worker:
                    for process in (child, *child.children(recursive=True)):
                        with contextlib.suppress(psutil.Error):
                            process.send_signal(signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        requested_at = self._requested_at
        if requested_at is None or frame is None or not self.armed:
            return
        if self._postponed or self._waits_for_update:
            return
        frames = list(stacks.outwards(frame))
        if any(each.f_code is self._on_unraisable.__code__ for each in frames):
            return  # Python discards an exception that is raised in this hook
        now = time.monotonic()
        if now < requested_at + _IMPORT_PATIENCE_SECONDS and self._is_importing_or_compiling(frames):
            self._deferred_until = now
            return
        is_overdue = now > max(requested_at, self._deferred_until) + _PATIENCE_SECONDS
        if not is_overdue and not self._is_good_place(frames):
            return
        # An interrupt is lost without a trace if it is raised while the garbage collector closes a file.
        if now < requested_at + _GC_PATIENCE_SECONDS and _is_collecting_garbage():
            return
        loaders.note_stop(frames)
        self._raise()

    def _is_importing_or_compiling(self, frames: list[FrameType]) -> bool:
        # The compiler swallows an interrupt or turns it into an error, and patches torch while it works.
        compiling = any(each.f_code.co_filename.endswith(COMPILER_FILES) for each in frames)
        return (compiling and not self._forced) or any(map(_in_library_import, frames))

    def _is_good_place(self, frames: list[FrameType]) -> bool:
        # The scheduler, the weight average and the user's counters are stepped after the optimizer, and must
        # stay in step with it. So after an update, Stop waits for the next forward or backward pass.
        after_update = status.ended_at > (self._requested_at or 0) - _PATIENCE_SECONDS
        if after_update and not self._forced and not any(map(_in_forward_or_backward, frames)):
            return False
        in_user_code = self.awaiting or any(map(stacks.in_cell, frames))
        # write() is an exception: a loop that prints gets the signal there, where it releases the GIL.
        in_engine = stacks.in_engine(frames[0]) and frames[0].f_code.co_name != "write"
        is_handling_exception = sys.exc_info()[1]
        if not in_user_code or in_engine or is_handling_exception:
            return False
        return not loaders.is_delicate(frames) and not any(map(_is_unsafe_to_interrupt, frames))

    def _raise(self) -> None:
        self._requested_at = None
        self.delivered = True
        raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt):  # raised in a finalizer, so try again
            self.request(self._cell)
        else:
            self._unraisable_hook(unraisable)
