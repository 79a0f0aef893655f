"""Puts off SIGTERM until a last save has been taken."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from ezpz_nb.system.lifetime import LAST_SAVE_SECONDS, wake_on_signals


def mute_dead_workers() -> Any:
    """A DataLoader's handler raises wherever the main thread is when a worker dies. Remove and return it."""
    handler = signal.getsignal(signal.SIGCHLD)
    return signal.signal(signal.SIGCHLD, signal.SIG_DFL) if callable(handler) else None


class Termination:
    def __init__(self) -> None:
        self.is_pending = False
        # The workers have got the signal too, and their deaths must not raise in the middle of the save.
        self._handler = lambda *_: mute_dead_workers()
        self._mask: set[int | signal.Signals] = set()

    def install(self, tell_kernel: Callable[[], None]) -> None:
        # A thread reads the signals, since a handler would not run while the main thread is in a collective.
        descriptor = wake_on_signals((signal.SIGTERM,))
        signal.signal(signal.SIGTERM, self._handler)
        threading.Thread(
            target=self._watch, args=(descriptor, tell_kernel), name="signals", daemon=True
        ).start()
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._reset)

    def proceed(self) -> None:
        """End this process, unless the cell has a handler of its own and so decides that itself."""
        was_pending, self.is_pending = self.is_pending, False
        if was_pending and signal.getsignal(signal.SIGTERM) is self._handler:
            # Only the main thread may use `signal.signal`, and it may never leave its cell.
            ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
            os.kill(os.getpid(), signal.SIGTERM)

    def _watch(self, descriptor: int, tell_kernel: Callable[[], None]) -> None:
        while numbers := os.read(descriptor, 4096):
            if signal.SIGTERM in numbers and not self.is_pending:
                self.is_pending = True
                deadline = threading.Timer(LAST_SAVE_SECONDS, self.proceed)
                deadline.daemon = True
                deadline.start()
                tell_kernel()

    # A forked worker is ended with SIGTERM, perhaps at once. That must not be taken for the rank's own.

    def _block(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        if signal.SIGTERM not in self._mask:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _reset(self) -> None:
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._unblock()
