"""Holds a running cell at a logged step, so that variables can be moved while all ranks stand at one step."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.protocol.replies import HoldPoint


class Pause:
    """Positions count the distinct steps logged in this cell, since step numbers may restart each epoch."""

    def __init__(self, interrupts: Interrupts, serve_one: Callable[[float], None]) -> None:
        self.held = False
        self._interrupts = interrupts
        self._serve_one = serve_one
        self.position = 0
        self._step: int | None = None
        self._target = math.inf

    def begin(self) -> None:
        self.position, self._step = 0, None
        self.release()

    def on_step(self, step: int) -> None:
        if step == self._step or threading.current_thread() is not threading.main_thread():
            return
        self._step = step
        self.position += 1
        try:
            while self.position >= self._target:
                self.held = True
                self._interrupts.check()
                self._serve_one(0.005)
            if self.held:  # after Stop, a release can overtake the request before it, which peers have served
                self._serve_one(0)
        finally:
            self.held = False

    def hold_at(self, position: int) -> HoldPoint:
        """Stop at `position`, or at the next step if that is behind; and say where this rank is."""
        self._target = position
        return {"position": self.position, "step": self._step, "held": self.held}

    def release(self) -> None:
        self._target = math.inf
