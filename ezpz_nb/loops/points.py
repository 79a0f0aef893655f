"""A resume point: all that one rank needs in order to go on with a cell. Snapshots store it.

The attributes of these classes are part of the snapshot format.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CellType
from typing import Any

from ezpz_nb.loops.iterators import Fetched
from ezpz_nb.loops.sources import Place
from ezpz_nb.loops.undoing import Change
from ezpz_nb.state.code import cell_contents

POINT = "the place in the cell"  # in a snapshot, these are stored as variables, none of which has such a name
CHANGES = "what the last iteration had changed"
METRICS = "the place in the cell's metrics"
_ON_ANOTHER_RANK = "another rank could not restore it"


@dataclass
class SavedFrame:
    place: Place
    scope: Any  # its globals: a dict, or the module that has them
    variables: dict[str, Any] = field(default_factory=dict)  # its locals when it was cut off
    cells: set[str] = field(default_factory=set)  # the locals that closures share. Their values are cells.
    at_mark: dict[str, Any] = field(default_factory=dict)  # the locals that go back to other values
    temporaries: set[str] = field(
        default_factory=set
    )  # the next iteration assigns these before it reads them
    lost: dict[str, str] = field(default_factory=dict)  # the locals that a snapshot lacks, and why
    arguments: list[str] | None = None  # `sys.argv`, if it is the top level of a script

    @property
    def globals(self) -> dict[str, Any]:
        return self.scope if type(self.scope) is dict else vars(self.scope)

    def values(self) -> dict[str, Any]:
        found = {}
        for name, value in self.variables.items():
            for each in cell_contents(value) if name in self.cells else [value]:
                found[name] = each
        return found

    def rewound(self) -> dict[str, Any]:
        """Return the locals with which the function goes on. This also sets those that closures share."""
        variables = dict(self.variables)
        for name, value in self.at_mark.items():
            if type(variables.get(name)) is CellType and name in self.cells:
                variables[name].cell_contents = value
            else:
                variables[name] = value
        return variables


@dataclass
class SavedLoop:
    description: str
    iterator: Any  # None for a `while` loop
    iterations: int | None  # that had ended
    fetched: list[Fetched] = field(default_factory=list)  # the items that have to be given again


@dataclass
class Point:
    frames: list[SavedFrame]  # outermost first. There are none on a rank that had finished the cell.
    loops: list[SavedLoop] = field(default_factory=list)
    is_at_top: bool = False  # of the loop that the last frame names. Otherwise its statement runs again.
    is_at_mark: bool = False  # the program goes back to an earlier moment than that of the fault
    changes: list[Change] = field(default_factory=list)  # to undo
    kept_in_sync: list[Change] = field(default_factory=list)  # to undo where a repair has copied the object
    for_next: list[tuple[Any, list[Fetched]]] = field(default_factory=list)
    random: Any = None
    metrics: Any = None
    needs_gradients: bool = False  # those that the parameters had when the cell was cut off
    drops_gradients: bool = False
    repeated: str = ""  # the iteration or the statement that runs again, if any does
    can_call_anew: bool = False  # nothing that matters has happened in the last frame
    trainer: Any = None  # goes on by its own means, in place of the last frame's call
    problem: str = ""
    open_files: list[Any] = field(default_factory=list)

    def parts(self) -> dict[str, Any]:
        """Return it as variables for a snapshot, so that one which cannot be saved costs only itself."""
        found: dict[str, Any] = {}
        for label, frame, name in self._variables():
            found[label] = frame.variables[name]
        for label, loop in self._loops():
            found[label] = loop.iterator
        found[CHANGES] = (
            self.changes,
            self.kept_in_sync,
            self.for_next,
            [loop.fetched for loop in self.loops],
            [frame.at_mark for frame in self.frames],
            self.trainer,
        )
        found[METRICS] = self.metrics
        found[POINT] = replace(
            self,
            frames=[
                replace(each, variables=dict.fromkeys(each.variables), at_mark={}) for each in self.frames
            ],
            loops=[replace(each, iterator=None, fetched=[]) for each in self.loops],
            changes=[],
            kept_in_sync=[],
            for_next=[],
            metrics=None,
            trainer=None,
        )
        return found

    @staticmethod
    def from_parts(parts: Mapping[str, Any], failures: Mapping[str, str]) -> Point:
        point: Point = parts[POINT]

        for label, frame, name in list(point._variables()):
            if label in parts:
                frame.variables[name] = parts[label]
            else:
                del frame.variables[name]
                frame.lost[name] = failures.get(label, _ON_ANOTHER_RANK)
        for label, loop in point._loops():
            loop.iterator = parts.get(label)
        point.problem = point.problem or point.why_incomplete(parts, failures)
        point.metrics = parts.get(METRICS)
        if CHANGES not in parts:
            return point
        point.changes, point.kept_in_sync, point.for_next, fetched, at_mark, point.trainer = parts[CHANGES]
        for loop, items in zip(point.loops, fetched):
            loop.fetched = items
        for frame, values in zip(point.frames, at_mark):
            frame.at_mark = values
        return point

    def why_incomplete(self, saved: Container[str], failures: Mapping[str, str]) -> str:
        """Say which part is missing without which the cell cannot go on, or return ""."""
        needed = {label: f"the place of {loop.description}" for label, loop in self._loops()}
        for label, what in {**needed, CHANGES: CHANGES, POINT: POINT}.items():
            if label not in saved:
                return f"The snapshot does not have {what}: {failures.get(label, _ON_ANOTHER_RANK)}."
        return ""

    def labels_of_variables(self) -> set[str]:
        return {label for label, _, _ in self._variables()}

    def _loops(self) -> Iterator[tuple[str, SavedLoop]]:
        labels: dict[str, None] = {}
        for loop in self.loops:
            label = _unique(loop.description.replace("`", ""), labels)
            labels[label] = None
            yield label, loop

    def _variables(self) -> Iterator[tuple[str, SavedFrame, str]]:
        labels: dict[str, None] = {}
        for frame in self.frames:
            for name in frame.variables:
                assert frame.place.function
                label = _unique(f"{name} in {frame.place.function[0]}()", labels)
                labels[label] = None
                yield label, frame, name

    def locals_by_function(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for frame in self.frames:
            if frame.place.function:
                found.setdefault(frame.place.function[0], frame.values())
        return found


def _unique(label: str, taken: Mapping[str, Any]) -> str:
    """A function may have called itself."""
    while label in taken:
        label += "'"
    return label
