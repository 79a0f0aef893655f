"""Goes on with a program from a resume point: it enters each frame again, and then puts the state back."""

from __future__ import annotations

import ast
import builtins
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ezpz_nb import frameworks
from ezpz_nb.compat import autograd
from ezpz_nb.dist import randomness, world
from ezpz_nb.frameworks.lookup import untracked_models
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.loops import continuing, files, iterators, mending, names, sources
from ezpz_nb.loops.hooks import hooks
from ezpz_nb.loops.points import Point, SavedFrame
from ezpz_nb.loops.searching import Search
from ezpz_nb.loops.sources import Place
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.loops.watching import Record
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.recovery import gradients, parts
from ezpz_nb.recovery.registry import registry

RunScript = Callable[[SavedFrame, Callable[[], None]], None]


@dataclass
class _Frame:
    saved: SavedFrame
    place: Place  # in the newest text of its function
    rest: list[Any]


class Continuation:
    """Making one changes nothing, and raises a UsageError if the program cannot go on."""

    def __init__(self, point: Point, has_lost_gradients: bool, cells_variables: dict[str, Any]) -> None:
        self.notes = [point.repeated] if point.repeated else []
        self.on_arrival: Callable[[], None] = lambda: None
        self.run_script: RunScript = lambda frame, run: run()
        self._point = point
        self._has_lost_gradients = has_lost_gradients
        self._cells_variables = cells_variables
        self._frames = self._plan()
        self._next = 0
        self._variables: dict[str, Any] = {}
        self._before_contexts: Record | None = None
        if point.trainer and point.trainer.problem:
            raise UsageError(point.trainer.problem)
        if problem := why_gradients_fail(point, has_lost_gradients):
            raise UsageError(problem)

    def _plan(self) -> list[_Frame]:
        point = self._point
        saved = list(point.frames)
        places = [self._newest_place(frame, point.is_at_top and frame is saved[-1]) for frame in saved]
        if len(saved) > 1 and self._is_better_called_anew(saved[-1], places[-1], places[-2]):
            saved.pop()
            places.pop()
            caller: Any = places[-1]
            places[-1] = Place(caller.source, caller.function, caller.path)
        planned = []
        for frame, place in zip(saved, places):
            if place is None:
                raise UsageError(
                    f"It was at {frame.place.describe()}, and that has been changed so much that the place "
                    "cannot be found again. Put that line back, with the loops and blocks around it."
                )
            rest = continuing.rest_of(
                place, point.is_at_top, point.trainer is not None and frame is saved[-1]
            )
            self._require_variables(frame, place, rest)
            planned.append(_Frame(frame, place, rest))
        return planned

    def _newest_place(self, frame: SavedFrame, is_at_top: bool) -> Place | None:
        newest = mending.newest_source(frame)
        return mending.moved(frame.place, *newest, is_at_top) if newest else frame.place

    def _is_better_called_anew(self, frame: SavedFrame, place: Place | None, caller: Place | None) -> bool:
        """A mended function starts again if its beginning has changed, and if that repeats nothing."""
        if not self._point.can_call_anew or not frame.place.function or frame.place.loops_around():
            return False
        if caller is None or caller.call is None:
            return False
        call = sources.calls_in(caller.statement)[caller.call]
        arguments = [each for each in ast.walk(call) if isinstance(each, ast.Call) and each is not call]
        return not names.with_effects(arguments) and (
            place is None or mending.begins_otherwise(frame.place, place)
        )

    def _require_variables(self, frame: SavedFrame, place: Place, rest: list[Any]) -> None:
        reopened = {each.name for each in self._point.open_files if each.function == frame.place.function}
        for name in sorted(continuing.names_needed(rest) & frame.lost.keys() - reopened):
            if name not in self._cells_variables:
                assert place.function
                raise UsageError(
                    f"The rest of {place.function[0]}() needs `{name}`, which is not in the snapshot: "
                    f"{frame.lost[name]}. Set `{name}` in a cell, and the function will take that."
                )

    # Entering the frames

    def begin(self) -> tuple[list[Any], str]:
        """Return the statements that the cell has to run, and its file."""
        point = self._point
        hooks.next_frame = self._next_frame
        hooks.take_variables = self._take_variables
        hooks.arrive = self._arrive
        hooks.go_on_with_trainer = self._go_on_with_trainer
        hooks.open_again = self._open_again
        hooks.context_of = continuing.context_of
        if point.metrics:
            point.metrics.go_on()
        if not self._frames:
            self._arrive()
            return [], ""
        files.reopen(point, self._cells_variables)
        tracker.to_reenter = deque(
            (
                iterators.repeating(loop.fetched, loop.iterator),
                loop.iterations,
                point.is_at_top and loop is point.loops[-1],
            )
            for loop in point.loops
        )
        self._record_before_contexts()
        first = self._frames[0]
        self._next = 1
        statements = continuing.rewritten(first.place, first.rest)
        if not isinstance(first.place.source.tree.body[-1], ast.Expr):  # IPython would show its value
            statements.append(ast.copy_location(ast.Pass(), statements[-1]))
        return statements, first.place.source.file

    def _record_before_contexts(self) -> None:
        """A `with` that is entered again may count or note that, and an unbroken run would not have."""
        watched = {}
        for frame in self._frames:
            contexts = [node for node in frame.place.nodes[:-1] if isinstance(node, ast.With)]
            variables = {**frame.saved.globals, **frame.saved.values()}
            for name in names.read_by(each for node in contexts for each in node.items) & variables.keys():
                # Without a mark, what the user's own context had set is not known, so it must set that again.
                is_librarys = isinstance(frameworks.adapter_of(variables[name]), ProcessBound)
                if is_librarys or self._point.is_at_mark:
                    watched.update(Search(variables[name]).watched)
        with autograd.unwatched():
            self._before_contexts = Record(list(watched.values()))

    def _open_again(self, name: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Stand in for the call in `with function(...) as name`."""
        saved = self._frames[self._next - 1].saved
        earlier = (saved.values() if saved.place.function else saved.globals).get(name)
        if continuing.reopen_bar(earlier):
            return earlier
        return continuing.open_again(function, *arguments, **options)

    def _next_frame(self) -> Callable[[], Any]:
        frame = self._frames[self._next]
        self._next += 1
        saved = frame.saved
        if frame.place.function is None:
            code = continuing.compile_top_level(frame.place, frame.rest)
            return lambda: self.run_script(saved, lambda: builtins.exec(code, saved.globals))
        stand_ins = {
            name: self._cells_variables[name] for name in saved.lost if name in self._cells_variables
        }
        self._variables = {**stand_ins, **saved.rewound()}
        return continuing.compile_function(saved, self._variables, frame.place, frame.rest)

    def _take_variables(self, wanted: list[str]) -> list[Any]:
        variables, self._variables = self._variables, {}
        return [variables[name] for name in wanted]

    # At the point

    def _arrive(self) -> None:
        point = self._point
        drops = not point.needs_gradients and (point.drops_gradients or self._has_lost_gradients)
        _settle_gradients(drops)
        world.undo_fault(keeps_accumulation=not drops)
        with autograd.unwatched():
            for change in self._before_contexts.changes_since() if self._before_contexts else ():
                change.undo()
            for change in point.kept_in_sync:
                if getattr(registry.find(change.owner, is_synced=True), "was_copied", False):
                    change.undo()
            for change in point.changes:
                change.undo()
        for part in registry.living(parts.Part):
            part.updates_to_skip = part.updates_given
            part.updates_given = 0
            part.was_copied = False
        if point.random:
            randomness.set_state(point.random)
        tracker.arrive(point.needs_gradients, point.for_next)
        self.on_arrival()
        # The hooks would otherwise keep the old values of the functions' variables alive.
        for name in ("next_frame", "take_variables", "arrive", "go_on_with_trainer"):
            delattr(hooks, name)
        self._point = Point([])
        self._frames = []
        self._before_contexts = None

    def _go_on_with_trainer(self) -> Any:
        trainer, random = self._point.trainer, self._point.random
        self._arrive()
        return trainer.go_on(random)


def why_gradients_fail(point: Point, are_lost: bool) -> str:
    """Say why the gradients that the next update needs are not as they were, or return ""."""
    optimizers = registry.living(parts.Optimizer)
    if not point.needs_gradients or any(part.updates_given for part in optimizers):
        return ""
    has_scaler = not point.is_at_mark and any(part.updates_in_cell for part in registry.living(parts.Scaler))
    if are_lost or has_scaler:
        return (
            f"It was at {point.frames[-1].place.describe()}, between a backward pass and its update, "
            "and those gradients are gone."
        )
    return ""


def _settle_gradients(drops: bool) -> None:
    gradients.settle(keep=not drops)
    if not drops:
        return
    for part in registry.living(parts.Optimizer):
        if type(part) is parts.Optimizer:
            for parameter in part.parameters():
                parameter.grad = None
    for model in (*(part.adapter for part in registry.models()), *untracked_models([])):
        if not isinstance(model, frameworks.ReplicaAdapter):
            model.reset()
