"""Ties between a process and its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
from collections.abc import Sequence
from socket import socket

LAST_SAVE_SECONDS = 600.0  # for which the end of ranks is put off, unless their saves have taken longer
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # with these, a scheduler says that a job ends soon

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # only Linux has it


def die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent ends, so that they can still be found."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wake_on_signals(numbers: tuple[signal.Signals, ...]) -> int:
    """Return a descriptor from which each of these signals can be read as one byte."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in numbers:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, lambda *_: None)
    return reader


class SignalWaiter:
    """Sleeps until a child ends or one of `stop_signals` arrives. For the main thread of a helper process."""

    def __init__(self, *stop_signals: int) -> None:
        self.told_to_stop = False
        self._stop_signals = stop_signals
        self.descriptor = wake_on_signals((signal.SIGCHLD,))  # readable after any of these signals
        for number in stop_signals:
            signal.signal(number, self._stop)

    def wait(self, seconds: float | None, sockets: Sequence[socket] = ()) -> list[socket]:
        """One of `sockets` becoming readable ends the wait too. Return those that are."""
        waited_for: list[int | socket] = [self.descriptor, *sockets]
        ready, _, _ = select.select(waited_for, [], [], seconds)
        if self.descriptor in ready:
            os.read(self.descriptor, 4096)
        return [each for each in sockets if each in ready]

    def close(self) -> None:
        """Give the signals their default actions again, as a forked child must."""
        for number in (signal.SIGCHLD, *self._stop_signals):
            signal.signal(number, signal.SIG_DFL)
        os.close(signal.set_wakeup_fd(-1))
        os.close(self.descriptor)

    def _stop(self, *_: object) -> None:
        self.told_to_stop = True


def reap_children() -> dict[int, int]:
    """Return the exit code of each child that has ended, by pid; negative for a signal."""
    exit_codes = {}
    with contextlib.suppress(ChildProcessError):  # there are no children
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            exit_codes[pid] = os.waitstatus_to_exitcode(status)
    return exit_codes
