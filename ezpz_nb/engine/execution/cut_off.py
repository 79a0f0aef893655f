"""Keeps the cells that were cut off on this rank, each with the point from which it can go on."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution import failures
from ezpz_nb.engine.execution.scripts import Script
from ezpz_nb.engine.execution.shell import ZMQRankShell, is_stop
from ezpz_nb.loops import choices
from ezpz_nb.loops.choices import Choice
from ezpz_nb.loops.frames import Entry
from ezpz_nb.loops.points import Point
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.replies import CutOffCell, PointOffers
from ezpz_nb.state.walking import is_a


@dataclass
class CutOff:
    run: str
    number: int
    source: str
    ranks: str
    point: Point | None = None
    problem: str = ""  # why the cell cannot go on
    has_trained: bool = False
    script: Script | None = None  # that it was running
    locals: dict[str, dict[str, Any]] = field(default_factory=dict)  # by function, if there is no point
    repairs: list[Callable[[], None]] = field(default_factory=list)
    backward_passes: int = 0  # that this rank had run by then
    needs_memory: str = ""  # "own" after its own out-of-memory error, and "peer" if a peer may have had one

    def describe(self) -> CutOffCell:
        problem = self.problem or (self.point.problem if self.point else "")
        return {
            "run": self.run,
            "number": self.number,
            "source": self.source,
            "ranks": self.ranks,
            "problem": problem,
        }

    def repair_iterators(self) -> None:
        while self.repairs:
            self.repairs.pop(0)()

    def locals_by_function(self) -> dict[str, dict[str, Any]]:
        return self.point.locals_by_function() if self.point else self.locals


class CutOffCells:
    """There are two at most: the latest, and the latest that has trained."""

    def __init__(self, shell: ZMQRankShell, reason_to_free: Callable[[BaseException], str]) -> None:
        self.cells: list[CutOff] = []
        self._shell = shell
        self._reason_to_free = reason_to_free
        self._cell = 0
        self._running = CutOff("", 0, "", "")
        self._is_busy = False
        self._error: BaseException | None = None
        self._not_reached: CutOff | None = None  # the cell is on its way to this one's point
        self._choices: list[Choice] = []
        tracker.on_new_training = self._drop_functions_models

    def find(self, run: str) -> CutOff:
        return next(each for each in self.cells if each.run == run)

    def begin_cell(self, request: requests.Run) -> None:
        self._cell, self._is_busy, self._error, self._choices = request.cell, True, None, []
        self._not_reached = self.find(request.run) if request.goes_on else None
        self._running = CutOff(request.run, request.number, request.source, request.ranks)
        if earlier := self._not_reached:
            self._running.number, self._running.has_trained = earlier.number, earlier.has_trained
        # A cell that is run again starts over, so its earlier model must not stay in memory.
        self.cells = [each for each in self.cells if each.source != request.source or each is earlier]
        if "post_mortem()" not in request.source:
            for each in self.cells:
                self._free_memory(each)

    def note_arrival(self) -> None:
        self.cells = [each for each in self.cells if each is not self._not_reached]
        self._not_reached = None

    def end_cell(self, error: BaseException | None) -> None:
        self._is_busy, self._error = False, error
        self._running.has_trained |= tracker.has_updated
        if error is None:
            self.note_arrival()
            tracker.release()

    @property
    def has_looped(self) -> bool:
        return tracker.has_looped or self._not_reached is not None

    def _free_memory(self, cut_off: CutOff) -> None:
        need, cut_off.needs_memory = cut_off.needs_memory, ""
        if not need or cut_off is self._not_reached:
            return
        frames = cut_off.point.frames if cut_off.point else []
        has_functions = any(frame.place.function for frame in frames) or cut_off.locals
        if need == "own" and has_functions and not (cut_off.has_trained or tracker.had_optimizer):
            cut_off.point, cut_off.locals = None, {}
            cut_off.problem = (
                "It ran out of memory, so its functions' variables were freed before the next cell."
            )
        for frame in frames:
            for name in frame.temporaries - frame.cells - frame.at_mark.keys():
                frame.variables.pop(name, None)
        for own in cut_off.locals.values():
            for name in [name for name, each in own.items() if is_a(each, torch.Tensor) and each.grad_fn]:
                del own[name]

    def _drop_functions_models(self) -> None:
        """A new optimizer has stepped, so a cut-off function's model would only take up memory."""
        for each in self.cells:
            if each.locals_by_function():
                each.point, each.locals, each.script = None, {}, None
                each.problem = (
                    f"In[{self._running.number}] has trained a new model since, so its own was freed."
                )

    # Choosing a point, together with the other ranks

    def list_points(self, request: requests.ListPoints) -> PointOffers:
        self._choices, problem, frames = (
            self._list(is_held=False) if request.cell == self._cell else ([], "", [])
        )
        return {
            "offers": [each.offer() for each in self._choices],
            "counts": tracker.surroundings.counts(),
            "has_looped": self.has_looped,
            "has_trained": self._running.has_trained or tracker.has_updated,
            "where": stacks.cell_line(frames),
            "problem": problem,
        }

    def _list(self, is_held: bool) -> tuple[list[Choice], str, stacks.Frames]:
        error = self._error
        frames = stacks.main_frames() if self._is_busy else []
        if error is not None:
            frames = stacks.users_part(traceback.walk_tb(error.__traceback__))
        if earlier := self._not_reached:
            assert earlier.point and tracker.note
            return [Choice(earlier.point, tracker.note.counts, repairs=earlier.repairs)], "", frames
        try:
            if self._is_busy:
                return (*choices.while_running(is_held), frames)
            if error is None:
                return [choices.at_end()], "", frames
            return (*choices.after_error(error, self._entries(error), is_stop(error)), frames)
        except Exception as trouble:  # reading a tensor fails after a fatal error on the device
            return (
                [],
                f"its state cannot be read ({failures.message_of(trouble).partition(chr(10))[0]})",
                frames,
            )

    def _entries(self, error: BaseException) -> list[Entry]:
        found: list[Entry] = []
        entry = error.__traceback__
        while entry is not None:
            if found or tracker.is_cells(entry.tb_frame):
                found.append(Entry(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
            entry = entry.tb_next
        return found

    def choose(self, request: requests.ChoosePoint) -> int | None:
        offered, self._choices = self._choices, []
        if request.cell != self._cell:
            return None
        if request.index is not None or request.problem:
            choice = None if request.index is None else offered[request.index]
            cut_off = self._cut_off_at(choice, request.problem)
            cut_off.has_trained = request.has_trained
            earlier = [each for each in self.cells if each.has_trained and each.run != cut_off.run]
            self.cells = [*([] if cut_off.has_trained else earlier[-1:]), cut_off]
        if not self._is_busy:
            self._error = self._not_reached = None
            tracker.release()
        return self.cells[0].number if self.cells[1:] and self.cells[0].point else None

    def _cut_off_at(self, choice: Choice | None, problem: str) -> CutOff:
        if choice and self._not_reached:
            return self._not_reached
        cut_off = replace(
            self._running, problem=problem, script=self._shell.latest_script, repairs=[], locals={}
        )
        cut_off.backward_passes = tracker.backward_passes
        if self._error is not None and (reason := self._reason_to_free(self._error)):
            cut_off.needs_memory = "own" if "memory" in reason else "peer"
        if choice is None:
            frames = stacks.users_part(traceback.walk_tb(self._error.__traceback__)) if self._error else []
            cut_off.locals = stacks.locals_by_function(frames, skip_libraries=True)
            return cut_off
        choice.take()
        cut_off.point, cut_off.repairs = choice.point, choice.repairs
        for frame in choice.point.frames[1:]:
            if frame.place.function is None:
                frame.arguments = self._shell.script_arguments
        return cut_off

    # Snapshots

    def to_save(self, running: str, is_held: bool) -> tuple[CutOff | None, Any]:
        """Return the cell that a new snapshot can go on with, and its offer if that cell is `running`."""
        if not running or running != self._running.run or (self._is_busy and not is_held):
            return (self.cells[-1] if self.cells else None), None
        found, problem, frames = self._list(is_held=True)
        if not found:
            why = problem or "it is in a loop that is not yours, or in none"
            problem = f"The snapshot was taken at {stacks.cell_line(frames)}, and {why}."
            return replace(self._running, problem=problem), None
        cut_off = self._cut_off_at(found[0], "")
        cut_off.has_trained |= tracker.has_updated
        return cut_off, found[0].offer()

    def set_restored(self, described: Mapping[str, Any] | None, point: Point | None) -> None:
        """The variables are those of a snapshot now, so no other cell can go on."""
        self.cells = []
        if described:
            cut_off = CutOff(
                described["run"], described["number"], described["source"], described["ranks"], point
            )
            cut_off.problem = described["problem"] or ("" if point else "Its place could not be restored.")
            cut_off.has_trained = described["has_trained"]
            cut_off.backward_passes = tracker.backward_passes
            self.cells = [cut_off]

    def locals_by_function(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for each in reversed(self.cells):
            for function, own in each.locals_by_function().items():
                found.setdefault(function, own)
        return found
