"""Runs work that may reach the user's code, and gives it up if it takes too long."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from ezpz_nb.dist.capture import beside_capture
from ezpz_nb.dist.devices import ACCELERATORS
from ezpz_nb.protocol.errors import EzpzError

Result = TypeVar("Result")


class TooSlow(Exception):
    pass


class Ended(EzpzError):
    """The kernel no longer waits for this work."""


class Watchdog:
    def __init__(self, device: torch.device, is_ended: Callable[[], bool]) -> None:
        self._device, self._is_ended = device, is_ended

    def run(self, work: Callable[[], Result], seconds: float) -> Result:
        """Raise what `work` raises, TooSlow or Ended."""
        # Not a Future: with an error in it, it would keep the user's tensors alive until a collection.
        results: list[Result] = []
        errors: list[Exception] = []
        thread = threading.Thread(target=self._work, args=(work, results, errors), name="look", daemon=True)
        if not self._is_ended():
            thread.start()
        deadline = time.monotonic() + seconds
        while thread.is_alive() and not self._is_ended() and time.monotonic() < deadline:
            thread.join(0.05)
        if is_late := thread.is_alive():  # an endless loop would take the GIL from the user's code for good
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
            if self._device.type in ACCELERATORS:  # a new thread would open the first device
                getattr(torch, self._device.type).set_device(self._device)
            with torch.no_grad(), beside_capture():
                results.append(work())
        except Exception as error:
            errors.append(error)
        except BaseException as error:
            errors.append(RuntimeError(f"it raised {type(error).__name__}"))


def why(error: Exception) -> str:
    """A few words for the row of what could not be read. The error's own text may be the user's code too."""
    if isinstance(error, Ended):
        raise error
    said = next((each for each in error.args[:1] if type(each) is str), "").partition("\n")[0][:160]
    return said if isinstance(error, TooSlow) else f"reading it raised {type(error).__name__}: {said}"
