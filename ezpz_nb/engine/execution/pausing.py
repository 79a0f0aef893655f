"""Holds a running cell where the kernel asks, so that variables move while all ranks stand at one step."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping

from ezpz_nb.engine import stacks
from ezpz_nb.engine.groups.collective_hook import CollectiveHook
from ezpz_nb.engine.groups.tracking import Unwatched
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.protocol.replies import COLLECTIVES, LOGS, UPDATES, HoldPoint
from ezpz_nb.recovery.updates import status


class Pause:
    """The clock of logs counts this cell's distinct steps, since their numbers may restart each epoch."""

    def __init__(
        self, interrupts: Interrupts, serve_one: Callable[[float], None], groups: Unwatched, may_hook: bool
    ) -> None:
        self.position = 0  # on the clock of logs
        self._interrupts, self._serve_one, self._groups = interrupts, serve_one, groups
        self._collectives = CollectiveHook(self._on_collective) if may_hook else None
        self._updates, self._has_team = 0, False
        self._step: int | None = None
        self._targets: Mapping[str, int] = {}
        self._place: tuple[str, int] | None = None  # the clock and position at which it is held

    @property
    def held(self) -> bool:
        return self._place is not None

    def begin(self) -> None:
        self.position, self._step, self._updates, self._has_team = 0, None, 0, False
        self.release()

    def on_step(self, step: int) -> None:
        if step != self._step and threading.current_thread() is threading.main_thread():
            self._step = step
            self.position += 1
            self._reach(LOGS, self.position)

    def on_update(self, team: frozenset[int]) -> None:
        """Beside an optimizer that ranks share, one that a rank has to itself is no measure of the step."""
        self._has_team |= len(team) > 1
        if len(team) > 1 or not self._has_team:
            self._updates += 1
            self._reach(UPDATES, self._updates)

    def _on_collective(self, position: int) -> None:
        if not status.open and threading.current_thread() is threading.main_thread():
            self._reach(COLLECTIVES, position)

    def _reach(self, clock: str, position: int) -> None:
        if not self._is_due(clock, position) or self.held:
            return
        try:
            self._place = clock, position
            while self._is_due(clock, position):
                if clock == LOGS:  # in mid-step, Stop finds a better place after the release
                    self._interrupts.check()
                self._serve_one(0.005)
            self._serve_one(0)  # after Stop, a release can overtake a request that peers have served
        finally:
            self._place = None

    def _is_due(self, clock: str, position: int) -> bool:
        return position >= self._targets.get(clock, math.inf)

    def hold_at(self, targets: Mapping[str, int]) -> HoldPoint:
        """Stop at the first of these positions, or at the next if that is behind; and tell the place."""
        self._aim(targets)
        place, frames = self._place, stacks.main_frames()
        positions = {LOGS: self.position}
        if self._collectives:
            positions.update({UPDATES: self._updates, COLLECTIVES: self._collectives.position()})
        return {
            "positions": positions,
            "step": self._step,
            "held": place[0] if place and self._is_due(*place) else "",
            "counts": self._groups.counts(),
            "lines": [line for frame, line in frames if stacks.in_script(frame)],
            "communicating": bool(stacks.communication_call(frames)),
        }

    def release(self) -> None:
        self._aim({})

    def _aim(self, targets: Mapping[str, int]) -> None:
        self._targets = targets
        if self._collectives:
            self._collectives.switch(COLLECTIVES in targets)
