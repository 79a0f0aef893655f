"""A site is one `for` or `while` statement in the user's code."""

from __future__ import annotations

import functools
from typing import Any

from ezpz_nb.loops import names, sources
from ezpz_nb.loops.hooks import hooks
from ezpz_nb.loops.sources import Place, Source


class Site:
    """Rewritten code reads two flags of it, which are attributes of `hooks` because that is quickest."""

    def __init__(self, number: int, source: Source, line: int, column: int) -> None:
        self.number = number
        self.source = source
        self.tracked_flag = f"tracks_{number}"  # whether the loop tells the tracker that it begins
        self.reporting_flag = f"reports_{number}"  # whether it also tells of each iteration
        self._start = line, column
        self.reset()

    def reset(self) -> None:
        """Forget what an earlier cell has shown."""
        setattr(hooks, self.tracked_flag, True)
        self.set_reporting(True)
        self.has_updates = False  # an optimizer has stepped in it, and not in a loop inside it
        self.has_training = False  # there has been an update or a backward pass anywhere inside it
        self.quick_iterations = 0  # in a row
        self.quick_runs = 0  # of the whole loop, in a row
        self.marks_taken = 0
        self.watched: dict[Any, Any] = {}  # what each variable leads to, from one mark to the next

    def set_reporting(self, is_on: bool) -> None:
        setattr(hooks, self.reporting_flag, is_on)

    @functools.cached_property
    def place(self) -> Place:
        for function in (None, *self.source.functions):
            for path, node in sources.statements_in(self.source.scope(function)):
                if isinstance(node, sources.LOOPS) and (node.lineno, node.col_offset) == self._start:
                    return Place(self.source, function, path)
        raise LookupError(f"There is no loop at {self.source.describe(self._start[0])}.")

    @functools.cached_property
    def temporaries(self) -> set[str]:
        return names.temporaries_of(self.place.statement)


class TrainerSite(Site):
    """A call of a trainer that has a loop of its own, and its own means of going on."""

    def __init__(self, call: Place) -> None:
        super().__init__(-1, call.source, call.statement.lineno, call.statement.col_offset)
        self.place = call
        self.temporaries = set()
        self.has_training = True


by_number: list[Site] = []
_by_place: dict[tuple[Source, int, int], Site] = {}


def site_of(source: Source, loop: Any) -> Site:
    key = (source, loop.lineno, loop.col_offset)
    if key not in _by_place:
        _by_place[key] = Site(len(by_number), *key)
        by_number.append(_by_place[key])
    return _by_place[key]
