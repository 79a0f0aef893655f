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
from ezpz_nb.recovery.updates import status
from ezpz_nb.system import imports

# How long Stop waits for an exception handler or the engine's own code to end, or for a model's next pass.
_PATIENCE_SECONDS = 0.5
# A package whose import is cut short can stay broken until a restart. The first optimizer imports sympy.
_IMPORT_PATIENCE_SECONDS = 30.0
_COLLECTION_PATIENCE_SECONDS = 3.0
_WORKER = re.compile(r"from multiprocessing\.\w+ import |torch_shm_manager")


def _in_pass(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("forward", "backward")


def _is_delicate(frame: FrameType) -> bool:
    # A `with` that is cut short on its way in or out never undoes its change, as in no_sync(). And in a
    # compiled call, Python is also called from C++ that expects no exception.
    code = frame.f_code
    return code.co_name in ("__enter__", "__exit__") or code.co_filename.endswith(COMPILED_CALL_FILE)


def _in_library_import(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    imported = code.co_name == "<module>" and caller is not None and "importlib" in caller.f_code.co_filename
    # IPython tries only once to load a magic.
    return (imported or code.co_name == "load_lazy") and bool(imports.INSTALLED.search(code.co_filename))


def _is_collecting() -> bool:
    """A collection that is asked for during another does nothing."""
    before = gc.get_stats()[0]["collections"]
    gc.collect(0)
    return gc.get_stats()[0]["collections"] == before


class Interrupts:
    def __init__(self) -> None:
        self.armed = False  # set while the cell's code may be running
        self.awaiting = False  # set while the event loop runs it
        self.delivered = False
        self._requested_at: float | None = None
        self._forced = False
        self._spared_until = 0.0  # the end of the update, import or compilation that Stop had to wait for
        self._postponed = 0
        self._cell = 0
        self._began = 0.0
        self._unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable

    def begin(self, cell: int) -> None:
        self._cell, self._began, self._requested_at, self.delivered = cell, time.time(), None, False
        self._forced = False

    def arm(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)  # an earlier cell may have replaced it
        self.armed = True

    def end(self) -> None:
        self.armed, self._requested_at, self._cell = False, None, 0

    def request(self, cell: int, force: bool = False) -> None:
        """Interrupt `cell` if it is running; in an update only by `force`. Called on a side thread."""
        self._forced = self._forced or (force and cell == self._cell and self._requested_at is not None)
        if cell == self._cell and self._requested_at is None:
            self._requested_at, self.delivered = time.monotonic(), False
            threading.Thread(target=self._insist, args=(cell,), daemon=True).start()

    @property
    def pending(self) -> bool:
        return self._requested_at is not None and self.armed

    @property
    def _spares_update(self) -> bool:
        if not status.open:
            return False
        # A vote ends by itself, and must not be left between its verdict and the update.
        return not self._forced or not status.open[0].torn

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Keep Stop out of a short piece of work that other ranks count on."""
        self._postponed += 1
        try:
            yield
        finally:
            self._postponed -= 1

    def check(self) -> None:
        """Let Stop end a wait in the engine's own code, without the signal handler's delay."""
        if self.pending and threading.current_thread() is threading.main_thread():
            self._raise()

    def _insist(self, cell: int) -> None:
        while self._cell == cell and self._requested_at is not None and self._spares_update:
            self._spared_until = time.monotonic()
            time.sleep(0.001)
        children_spared = True
        while self._cell == cell and (requested_at := self._requested_at) is not None:
            if self._spares_update:
                time.sleep(0.001)
                continue
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(0.01)
            if signal.getsignal(signal.SIGINT) != self._on_signal and self.armed:
                # The cell has a handler of its own: once is enough.
                self._requested_at = None
            if children_spared and time.monotonic() - requested_at > _PATIENCE_SECONDS:
                children_spared = False
                self._interrupt_new_children()

    def _interrupt_new_children(self) -> None:
        # os.system() returns only when its command does. Workers, forked or spawned, are left alone.
        rank = psutil.Process()
        for child in rank.children():
            with contextlib.suppress(psutil.Error):
                is_worker = child.cmdline() == rank.cmdline() or _WORKER.search(" ".join(child.cmdline()))
                if child.create_time() >= self._began - 1 and not is_worker:
                    for process in (child, *child.children(recursive=True)):
                        with contextlib.suppress(psutil.Error):
                            process.send_signal(signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        requested_at = self._requested_at
        if requested_at is None or not self.armed or self._postponed or self._spares_update or frame is None:
            return
        frames = list(stacks.outwards(frame))
        if any(each.f_code is self._on_unraisable.__code__ for each in frames):  # it would be dropped there
            return
        now = time.monotonic()
        if now < requested_at + _IMPORT_PATIENCE_SECONDS and self._must_not_be_cut(frames):
            self._spared_until = now
        elif now > max(requested_at, self._spared_until) + _PATIENCE_SECONDS or self._is_good_place(frames):
            # A file that the collector closes drops the interrupt, and tells no hook.
            if now < requested_at + _COLLECTION_PATIENCE_SECONDS and _is_collecting():
                return
            loaders.note_stop(frames)
            self._raise()

    def _must_not_be_cut(self, frames: list[FrameType]) -> bool:
        # The compiler swallows an interrupt or turns it into an error, and patches torch while it works.
        compiling = any(each.f_code.co_filename.endswith(COMPILER_FILES) for each in frames)
        return (compiling and not self._forced) or any(map(_in_library_import, frames))

    def _is_good_place(self, frames: list[FrameType]) -> bool:
        # After an update come the scheduler, the average and the user's counters, which belong with it.
        after_update = status.ended_at > (self._requested_at or 0) - _PATIENCE_SECONDS
        if after_update and not self._forced and not any(map(_in_pass, frames)):
            return False
        in_user_code = self.awaiting or any(map(stacks.in_cell, frames))
        # A loop that prints takes the signal in our write(), where it lets go of the GIL.
        in_ours = stacks.in_engine(frames[0]) and frames[0].f_code.co_name != "write"
        delicate = (
            in_ours or sys.exc_info()[1] or loaders.is_delicate(frames) or any(map(_is_delicate, frames))
        )
        return in_user_code and not delicate

    def _raise(self) -> None:
        self._requested_at, self.delivered = None, True
        raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt):  # it landed in a finalizer
            self.request(self._cell)
        else:
            self._unraisable_hook(unraisable)
