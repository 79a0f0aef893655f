"""Pauses a running cell where the kernel asks, so that variables move while all ranks are at one step.

The best place is the top of a loop's iteration. In a library's loop there is none, and then there are three
other kinds of pause point: an `ezpz.log` call, an optimizer's update, and a collective. A position is the
number of pause points of one kind that this rank has reached.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping

from ezpz_nb.engine import stacks
from ezpz_nb.engine.groups.collective_hook import CollectiveHook
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.loops.notes import Surroundings
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.protocol.collective_counts import has_reached
from ezpz_nb.protocol.replies import COLLECTIVES, LOGS, STEPS, UPDATES, HoldPoint, TopReply
from ezpz_nb.protocol.requests import HoldAtTop
from ezpz_nb.recovery.updates import status

# After so many updates or logged steps with no top between them, the loop must be a library's.
_UPDATES_WITHOUT_A_TOP = 8
_LOGS_WITHOUT_A_TOP = 16


class Pause(Surroundings):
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
        self._hold = 0
        self._wanted_top: HoldAtTop | None = None
        self._top: tuple[int, str, int] | None = None  # where it is held: the grade, the loop, and the hold
        self._reset_positions()

    @property
    def held(self) -> bool:
        return self._paused_at is not None or self._top is not None

    @property
    def moment(self) -> int | None:
        """A number that is equal on the ranks which are held together. It is None unless this one is held."""
        if top := self._top:
            return top[2]
        return self._hold if self._paused_at else None

    @property
    def places_passed(self) -> int:
        return tracker.tops + self.position + self._updates

    # At the top of an iteration

    def counts(self) -> dict[str, int]:
        return self._groups.programs_counts()

    def may_have_garbage(self) -> bool:
        return self._groups.any_aborted()

    def is_top_wanted(self) -> bool:
        self._position_at_top = self.position
        return self._wanted_top is not None or self._interrupts.pending

    def at_top(self, grade: int, where: str) -> bool:
        was_held = False
        try:
            while (wanted := self._wanted_top) and self._serves(wanted, grade):
                self._top = grade, where, wanted.hold
                was_held = True
                self._interrupts.check_between_iterations()
                self._serve_one(0.005)
            if was_held:  # after Stop, the release can arrive ahead of a request that others have answered
                self._serve_one(0)
        finally:
            self._top = None
        self._interrupts.check_between_iterations()
        return was_held

    def _serves(self, wanted: HoldAtTop, grade: int) -> bool:
        is_good_enough = wanted.grade is not None and grade <= wanted.grade
        return is_good_enough and has_reached(self._progress(), wanted.targets)

    def _progress(self) -> dict[str, int]:
        return {**self._groups.counts(), STEPS: tracker.steps, LOGS: self.position}

    def hold_at_top(self, request: HoldAtTop) -> TopReply:
        top = self._top
        is_held_elsewhere = self._paused_at is not None or (top is not None and top[2] != request.hold)
        if request.grade is not None and not is_held_elsewhere:
            self._wanted_top = request
            tracker.wake()
        logs_since_top = self.position - self._position_at_top
        return {
            "held_at": top[1] if top and self._serves(request, top[0]) else "",
            "is_held_elsewhere": is_held_elsewhere,
            "progress": self._progress(),
            "is_in_loop": tracker.is_in_loop,
            "has_trained": tracker.has_updated or tracker.has_backward,
            "is_in_other_loop": tracker.updates_since_top >= _UPDATES_WITHOUT_A_TOP
            or logs_since_top >= _LOGS_WITHOUT_A_TOP,
        }

    # In a library's loop

    def begin(self) -> None:
        self._reset_positions()
        self.release()

    def _reset_positions(self) -> None:
        # Logged steps are counted, because their own numbers may restart with each epoch.
        self.position = 0
        self._position_at_top = 0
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

    def hold_at(self, targets: Mapping[str, int], hold: int) -> HoldPoint:
        """Pause at the first pause point that is at or past its target. Return where this rank is now."""
        self._hold = hold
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
        self._wanted_top = None
        self._set_targets({})

    def _set_targets(self, targets: Mapping[str, int]) -> None:
        self._targets = targets
        if self._collectives:
            self._collectives.switch(COLLECTIVES in targets)
