"""Pauses a running cell where the kernel asks, so that variables move while all ranks are at one step.

There are three kinds of pause point: an `ezpz.log` call, an optimizer's update, and a collective.
A position is the number of pause points of one kind that this rank has reached.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping

from ezpz_nb.engine import stacks
from ezpz_nb.engine.groups.collective_hook import CollectiveHook
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.protocol.replies import COLLECTIVES, LOGS, UPDATES, HoldPoint
from ezpz_nb.recovery.updates import status


class Pause:
    def __init__(
        self, interrupts: Interrupts, serve_one: Callable[[float], None], groups: Groups, may_hook: bool
    ) -> None:
        """`serve_one(timeout)` answers one request of the kernel. It is called while the cell is paused."""
        self._interrupts = interrupts
        self._serve_one = serve_one
        self._groups = groups
        self._collectives = CollectiveHook(self._on_collective) if may_hook else None
        self._targets: Mapping[str, int] = {}  # the position at which to pause, by kind of pause point
        self._paused_at: tuple[str, int] | None = None  # the kind of pause point, and the position
        self._reset_positions()

    @property
    def held(self) -> bool:
        return self._paused_at is not None

    def begin(self) -> None:
        self._reset_positions()
        self.release()

    def _reset_positions(self) -> None:
        # Logged steps are counted, because their own numbers may restart with each epoch.
        self.position = 0
        self._step: int | None = None
        self._updates = 0
        self._has_shared_optimizer = False

    def on_step(self, step: int) -> None:
        if step != self._step and threading.current_thread() is threading.main_thread():
            self._step = step
            self.position += 1
            self._pause_if_due(LOGS, self.position)

    def on_update(self, holders: frozenset[int]) -> None:
        """Count an update of a model that the ranks `holders` hold."""
        if len(holders) > 1:
            self._has_shared_optimizer = True
        elif self._has_shared_optimizer:
            return  # an optimizer of this rank alone may step at other times than the shared one
        self._updates += 1
        self._pause_if_due(UPDATES, self._updates)

    def _on_collective(self, position: int) -> None:
        # The cell must not pause at a collective inside an update.
        if not status.open and threading.current_thread() is threading.main_thread():
            self._pause_if_due(COLLECTIVES, position)

    def _pause_if_due(self, point: str, position: int) -> None:
        if not self._is_due(point, position) or self.held:
            return
        try:
            self._paused_at = point, position
            while self._is_due(point, position):
                # The other pause points lie inside a step, so there Stop is raised after the release.
                if point == LOGS:
                    self._interrupts.check()
                self._serve_one(0.005)
            # After Stop, the release can arrive ahead of a request that other ranks have already answered.
            self._serve_one(0)
        finally:
            self._paused_at = None

    def _is_due(self, point: str, position: int) -> bool:
        return position >= self._targets.get(point, math.inf)

    def hold_at(self, targets: Mapping[str, int]) -> HoldPoint:
        """Pause at the first pause point that is at or past its target. Return where this rank is now."""
        self._set_targets(targets)
        paused_at = self._paused_at
        frames = stacks.main_frames()
        positions = {LOGS: self.position}
        if self._collectives:
            positions[UPDATES] = self._updates
            positions[COLLECTIVES] = self._collectives.position()
        return {
            "positions": positions,
            "step": self._step,
            "held": paused_at[0] if paused_at and self._is_due(*paused_at) else "",
            "counts": self._groups.counts(),
            "lines": [line for frame, line in frames if stacks.in_script(frame)],
            "communicating": bool(stacks.communication_call(frames)),
        }

    def release(self) -> None:
        self._set_targets({})

    def _set_targets(self, targets: Mapping[str, int]) -> None:
        self._targets = targets
        if self._collectives:
            self._collectives.switch(COLLECTIVES in targets)
