"""Runs work that may call the user's code on a thread of its own, and abandons it if it takes too long."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ezpz_nb.dist import accelerator
from ezpz_nb.protocol.errors import EzpzError

Result = TypeVar("Result")


class TooSlow(Exception):
    pass


class Ended(EzpzError):
    """The kernel no longer waits for this work."""


Allow = Callable[[float], None]  # gives the work this many seconds from now


class _Batch:
    """Pieces of work that one thread does in turn."""

    def __init__(self, works: Sequence[Callable[[Allow], None]], seconds: float) -> None:
        self._works, self._seconds = works, seconds
        self.errors: dict[int, Exception] = {}
        self.index = 0  # of the work that is under way
        self.is_abandoned = False
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        self.allowed, self.deadline = seconds, time.monotonic() + seconds

    def run(self, device: torch.device) -> None:
        for index, work in enumerate(self._works):
            if self.is_abandoned:
                return
            self.allow(self._seconds)
            self.index = index
            try:
                with accelerator.from_any_thread(device):
                    torch.set_grad_enabled(False)  # for this thread only
                    work(self.allow)
            except BaseException as error:
                if not self.is_abandoned:
                    self.errors[index] = (
                        error
                        if isinstance(error, Exception)
                        else RuntimeError(f"it raised {type(error).__name__}")
                    )


class Watchdog:
    def __init__(self, device: torch.device, is_ended: Callable[[], bool]) -> None:
        self._device = device
        self._is_ended = is_ended

    def run(self, work: Callable[[], Result], seconds: float) -> Result:
        """Raise what `work` raises, TooSlow or Ended."""
        results: list[Result] = []
        if errors := self.run_each([lambda _: results.append(work())], seconds):
            raise errors.pop(0)
        return results.pop()

    def run_each(self, works: Sequence[Callable[[Allow], None]], seconds: float) -> dict[int, Exception]:
        """Give each work `seconds`, and return the errors by index. Only Ended is raised.

        The works share a thread until one is too slow, since starting a thread takes longer than most do.
        """
        errors: dict[int, Exception] = {}
        done = 0
        while done < len(works):
            batch = _Batch(works[done:], seconds)
            is_late = self._wait_for(batch)
            last = batch.index
            errors.update({done + index: error for index, error in list(batch.errors.items())})
            batch.errors.clear()  # their frames refer to the batch, and a cycle would keep tensors alive
            if is_late:
                errors[done + last] = TooSlow(f"reading it took over {batch.allowed:.0f} s")
            done += last + 1
        return errors

    def _wait_for(self, batch: _Batch) -> bool:
        """Return whether it was abandoned."""
        thread = threading.Thread(target=batch.run, args=(self._device,), name="look", daemon=True)
        if not self._is_ended():
            thread.start()
        while thread.is_alive() and not self._is_ended() and time.monotonic() < batch.deadline:
            thread.join(0.05)
        if thread.is_alive():  # end it, or an endless loop would compete with the user's code for the GIL
            batch.is_abandoned = True
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            )
        if self._is_ended():
            batch.errors.clear()
            raise Ended("Stopped.")
        return batch.is_abandoned


def why(error: Exception) -> str:
    """Say in a few words why a variable could not be read."""
    # str(error) is avoided, because it may run the user's code.
    has_message = error.args and type(error.args[0]) is str
    message = error.args[0].partition("\n")[0][:160] if has_message else ""
    return message if isinstance(error, TooSlow) else f"reading it raised {type(error).__name__}: {message}"
