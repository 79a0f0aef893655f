"""Runs work that may call the user's code on a thread of its own, and abandons it if it takes too long."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from ezpz_nb.dist import accelerator
from ezpz_nb.protocol.errors import EzpzError

Result = TypeVar("Result")


class TooSlow(Exception):
    pass


class Ended(EzpzError):
    """The kernel no longer waits for this work."""


class Watchdog:
    def __init__(self, device: torch.device, is_ended: Callable[[], bool]) -> None:
        self._device = device
        self._is_ended = is_ended

    def run(self, work: Callable[[], Result], seconds: float) -> Result:
        """Raise what `work` raises, TooSlow or Ended."""
        # A Future that holds an error is in a reference cycle, which would delay freeing the user's tensors.
        results: list[Result] = []
        errors: list[Exception] = []
        thread = threading.Thread(target=self._work, args=(work, results, errors), name="look", daemon=True)
        if not self._is_ended():
            thread.start()
        deadline = time.monotonic() + seconds
        while thread.is_alive() and not self._is_ended() and time.monotonic() < deadline:
            thread.join(0.05)
        is_late = thread.is_alive()
        if is_late:  # end the thread, or an endless loop would compete with the user's code for the GIL
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            )
        if self._is_ended():
            raise Ended("Stopped.")
        if is_late:
            raise TooSlow(f"reading it took over {seconds:.0f} s")
        if errors:
            raise errors.pop()
        return results.pop()

    def _work(self, work: Callable[[], Result], results: list[Result], errors: list[Exception]) -> None:
        try:
            with accelerator.from_any_thread(self._device), torch.no_grad():
                results.append(work())
        except Exception as error:
            errors.append(error)
        except BaseException as error:
            errors.append(RuntimeError(f"it raised {type(error).__name__}"))


def why(error: Exception) -> str:
    """Say in a few words why a variable could not be read."""
    if isinstance(error, Ended):
        raise error
    # str(error) is avoided, because it may run the user's code.
    has_message = error.args and type(error.args[0]) is str
    message = error.args[0].partition("\n")[0][:160] if has_message else ""
    return message if isinstance(error, TooSlow) else f"reading it raised {type(error).__name__}: {message}"
