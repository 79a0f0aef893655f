"""Follows a rank's variables from cell to cell, for two questions that a later snapshot must answer.

Which values did training change? `restore --into` loads those, and leaves what the set-up computed.
Which variables were equal on a rank that has died since? For that, each rank appends their outlines to a
file of its own. Nothing is compared, and no rank waits for another, until one is dead.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path as File
from typing import Any

from ezpz_nb.snapshot import paths
from ezpz_nb.snapshot.outlines import Outline, SmallTensor, is_of_a_library, outline
from ezpz_nb.snapshot.paths import Path
from ezpz_nb.state.walking import is_atom

Moment = tuple[int, float]  # a cell, and how many steps it has logged
END_OF_CELL = math.inf
# An outline that costs more than this is made again only around training and for a snapshot. The choice
# depends on no clock, so that all ranks make it alike.
_CHEAP = 300


@dataclass
class _Seen:
    identity: Any  # a number or a text itself, and the id of anything else, which must not be kept alive
    outline: Outline
    trainings: int  # how many cells had begun to train when the outline was made
    may_have_changed: bool = False

    def is_of(self, value: Any) -> bool:
        return self.identity is value if is_atom(value) else self.identity == _identity(value)


def _identity(value: Any) -> Any:
    return value if is_atom(value) else (id(value), id(type(value)))


@dataclass
class Agreement:
    """What this rank can give to one that is dead."""

    equal: list[str] = field(default_factory=list)  # when they were last compared, apart from `own_values`
    own_values: dict[str, list[tuple[Path, Any]]] = field(default_factory=dict)  # such as `sampler.rank`
    changed: list[str] = field(default_factory=list)  # of `equal`: this rank's has changed since
    outdated: list[str] = field(default_factory=list)  # where it has changed in one of the `own_values`
    lacking: list[str] = field(default_factory=list)  # places in `equal` where only that rank had an object
    sampled: list[str] = field(default_factory=list)  # of `equal`: too large to have been read whole


class Watch:
    def __init__(self, folder: File, rank: int) -> None:
        # The places in each variable that were set after an update. True if one had a value before that, and
        # False if it is new, and so may just as well belong to a later set-up in the same cell.
        self.trained: dict[str, dict[Path, bool]] = {}
        self.made_in: dict[str, str] = {}  # the cell that made each variable
        self._folder, self._rank = folder, rank
        self._seen: dict[str, _Seen] = {}
        self._trainings = 0
        self._cell = ""
        self._mentioned: set[str] = set()
        self.is_training = False  # the latest cell has stepped an optimizer
        self._was_training = False  # so did the one before it

    def begin_cell(self, source: str, label: str) -> None:
        self._cell = label
        self._mentioned = set(re.findall(r"\w+", source))
        self._was_training, self.is_training = self.is_training, False

    def begin_training(self, variables: Mapping[str, Any], cell: int, made_optimizer: bool) -> None:
        """An optimizer is about to make its first update in the cell. Changes from here on are training's."""
        # A cell that only goes on with training may count its step before that update.
        is_going_on = self._was_training and not made_optimizer
        self._trainings += is_going_on
        self._look(
            variables, (cell, 0), around_training=True, is_set_up=made_optimizer and not self.is_training
        )
        self._trainings += 1
        self.is_training = True

    def end_cell(self, variables: Mapping[str, Any], cell: int, made_optimizer: bool) -> None:
        is_set_up = made_optimizer and not self.is_training
        self._look(variables, (cell, END_OF_CELL), self.is_training, is_set_up)

    def note_set(self, values: Mapping[str, Any], moment: Moment) -> None:
        """A push or a restore has set these variables."""
        outlines = {name: outline(value) for name, value in values.items()}
        for name, value in values.items():
            self._seen[name] = _Seen(_identity(value), outlines[name], self._trainings)
        self._write(moment, outlines)

    def look_at_all(self, variables: Mapping[str, Any], moment: Moment | None) -> None:
        """Without a moment, nothing is written, so the ranks' files stay as they are to be compared."""
        self._look(variables, moment, everything=True)

    def note_idle(self, cell: int) -> None:
        """This rank takes no part in a cell, so its variables are the same at that cell's end."""
        self._write((cell, END_OF_CELL), {})

    def plain_places(self) -> dict[str, Any]:
        """Return the small plain values in the variables, by their dotted names."""
        return {
            paths.dotted((*paths.of_variable(name), *path)): value
            for name, seen in self._seen.items()
            for path, (is_plain, value) in seen.outline.entries.items()
            if is_plain and paths.is_direct(path)
        }

    def _look(
        self,
        variables: Mapping[str, Any],
        moment: Moment | None,
        around_training: bool = False,
        is_set_up: bool = False,
        everything: bool = False,
    ) -> None:
        changes: dict[str, Outline | None] = dict.fromkeys(self._seen.keys() - variables.keys())
        for name in changes:
            for table in (self._seen, self.trained, self.made_in):
                table.pop(name, None)
        for name, value in variables.items():
            seen = self._seen.get(name)
            is_rebound = seen is None or not seen.is_of(value)
            if seen and not is_rebound:
                if is_atom(value):
                    seen.trainings = self._trainings
                    continue
                seen.may_have_changed |= name in self._mentioned
                is_cheap = seen.outline.cost <= _CHEAP
                if around_training:
                    is_due = is_cheap or seen.may_have_changed
                else:
                    is_due = is_cheap and seen.may_have_changed
                if not (is_due or everything):
                    continue
            new = outline(value)
            if seen is None or new != seen.outline:
                changes[name] = new
            self._note_change(name, seen, new, is_rebound, is_set_up)
            self._seen[name] = _Seen(_identity(value), new, self._trainings)
        if moment:
            self._write(moment, changes)

    def _note_change(
        self, name: str, seen: _Seen | None, new: Outline, is_rebound: bool, is_set_up: bool
    ) -> None:
        old = seen.outline if seen else Outline()
        changed = _differences(old, new)
        by_training = seen.trainings != self._trainings if seen else self.is_training
        if is_set_up and is_rebound:
            self.trained.pop(name, None)
        elif by_training and changed:
            places = {**self.trained.get(name, {}), **{path: path in old.entries for path in changed}}
            self.trained[name] = {path: each for path, each in places.items() if path in new.entries}
        if seen is None or (is_rebound and not by_training):
            self.made_in.pop(name, None)  # so that the names stay in the order of their cells
            self.made_in[name] = self._cell

    def _file(self, rank: int) -> File:
        return self._folder / f"variables-{rank}.pickle"

    def _write(self, moment: Moment, changes: Mapping[str, Outline | None]) -> None:
        with contextlib.suppress(OSError):  # a cell must not fail for want of this
            descriptor = os.open(self._file(self._rank), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with open(descriptor, "wb") as file:
                file.write(pickle.dumps((moment, changes)))

    def _read(self, rank: int) -> Iterator[tuple[Moment, dict[str, Outline | None]]]:
        with (
            contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
            open(self._file(rank), "rb") as file,
        ):
            while True:
                yield pickle.load(file)

    def _outlines_at(self, rank: int, until: Moment) -> tuple[dict[str, Outline | None], Moment]:
        outlines: dict[str, Outline | None] = {}
        latest: Moment = (-1, 0)
        for moment, changes in self._read(rank):
            if moment <= until:
                outlines.update(changes)
                latest = max(latest, moment)
        return outlines, latest

    def agreement_with(self, dead_rank: int, variables: Mapping[str, Any]) -> Agreement:
        """Compare the last that a dead rank wrote with what this rank had at that moment."""
        theirs, moment = self._outlines_at(dead_rank, (2**63, 0))
        ours, _ = self._outlines_at(self._rank, moment)
        agreement = Agreement()
        for name, seen in self._seen.items():
            own, other = ours.get(name), theirs.get(name)
            if not (own and other and own.is_complete and other.is_complete):
                continue
            places = _differing_places(own, other)
            if places is None:
                continue
            differing, lacking = places
            if not all(_can_be_set(variables, name, path) for path in differing):
                continue
            agreement.equal.append(name)
            if differing:
                agreement.own_values[name] = [(path, other.entries[path][1]) for path in differing]
            agreement.lacking += [paths.dotted((*paths.of_variable(name), *path)) for path in lacking]
            since = _differences(own, seen.outline)
            if since & differing:
                agreement.outdated.append(name)
            elif since:
                agreement.changed.append(name)
            if own.is_sampled:
                agreement.sampled.append(name)
        return agreement


def _is_same(one: Outline, other: Outline, path: Path) -> bool:
    first, second = one.entries.get(path), other.entries.get(path)
    return first == second or repr(first) == repr(second)  # NaN is not equal to itself


def _differences(old: Outline, new: Outline) -> set[Path]:
    """A script's globals are variables in their own right, so they do not count for its functions."""
    changed = (path for path in new.entries if not _is_same(old, new, path))
    return {path for path in changed if all(kind != paths.GLOBAL for kind, _ in path)}


def _differing_places(ours: Outline, theirs: Outline) -> tuple[set[Path], list[Path]] | None:
    """Return two kinds of places, or None if the values differ in any other way.

    In the first, the other rank had a plain value of its own. In the second, it had a library's object where
    this rank has None, as the first rank has a logger.
    """
    differing: set[Path] = set()
    lacking: list[Path] = []
    settled: set[Path] = set()
    for path in sorted({**ours.entries, **theirs.entries}, key=len):
        if path and path[:-1] in settled:
            settled.add(path)
        elif not _is_same(ours, theirs, path):
            if path not in ours.entries or path not in theirs.entries:
                return None
            (_, our_value), (is_plain, value) = ours.entries[path], theirs.entries[path]
            if is_plain and (type(value) is not SmallTensor or type(our_value) is SmallTensor):
                differing.add(path)
            elif path and our_value is None and is_of_a_library(theirs.entries[path]):
                lacking.append(path)
            else:
                return None
            settled.add(path)
    return differing, lacking


def _can_be_set(variables: Mapping[str, Any], name: str, path: Path) -> bool:
    """A place that has gone since needs no value."""
    whole = (*paths.of_variable(name), *path)
    chain = paths.follow(variables, whole)
    return len(chain) <= len(whole) or paths.can_put(chain[-2], whole[-1])
