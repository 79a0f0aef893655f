"""Ties between a process and its parent."""

from __future__ import annotations

import ctypes
import os
import select
import signal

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
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup still holds
            signal.signal(number, lambda *_: None)
    return reader


class SignalWaiter:
    """Sleeps until a child ends or one of `stop_signals` arrives. For the main thread of a helper process."""

    def __init__(self, *stop_signals: int) -> None:
        self.told_to_stop = False
        self._readable = wake_on_signals((signal.SIGCHLD,))
        for number in stop_signals:
            signal.signal(number, self._stop)

    def wait(self, seconds: float) -> None:
        if select.select([self._readable], [], [], seconds)[0]:
            os.read(self._readable, 4096)

    def _stop(self, *_: object) -> None:
        self.told_to_stop = True


def reap_children() -> dict[int, int]:
    """Return the exit code of each child that has ended, by pid; negative for a signal."""
    ended = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        pass
    return ended
