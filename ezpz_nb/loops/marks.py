"""A mark is what is noted at the top of an iteration, so that the program can be taken back there."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from ezpz_nb.loops import frames
from ezpz_nb.loops.iterators import Position
from ezpz_nb.loops.searching import Search, globals_of
from ezpz_nb.loops.sites import Site
from ezpz_nb.loops.sources import Place
from ezpz_nb.loops.watching import Record, Variables, Watched
from ezpz_nb.state.walking import is_a, is_atom

_MOST_FETCHES = 512
_MOST_FETCHED_BYTES = 1 << 30
_CONTAINERS = (list, tuple, dict)


class Loop:
    """One run of a loop, from its first iteration to its last."""

    def __init__(self, site: Site, frame: FrameType, callers: list[tuple[FrameType, Place]]) -> None:
        self.site = site
        self.frame = frame
        self.callers = callers  # the frames outside its own, each with the call that it is in
        self.iterator: Any = None  # a `while` loop has none
        self.iterations: int | None = 0  # that have ended; None once some have not been counted
        self.is_at_first_top = True
        self.fetch: Fetch | None = None  # while its next item is being fetched
        self.began = self.left_top_at = 0.0  # not counting the time that tracking takes


@dataclass(eq=False)
class Fetch:
    """One call for an iterator's next item: by a `for` loop, or by `next`."""

    iterator: Any
    position: Position
    loop: Loop | None  # None for `next`
    inside: tuple[Fetch, ...]  # the fetches that were under way, such as that from a generator
    before: Record | None = None  # these three are noted only if the fetch can change anything
    after: Record | None = None
    random: Any = None
    item: Any = None
    error: BaseException | None = None
    item_record: Record | None = None
    size: int = 0


@dataclass(eq=False)
class Mark:
    loops: tuple[Loop, ...]  # outermost first. The mark is at the top of the last.
    variables: list[dict[str, Any]]  # the locals of each frame
    record: Record
    iterators: dict[int, Any]  # that the loop's variables lead to, by id
    has_optimizer: bool
    random: Any
    counts: dict[str, int]  # of collectives
    runs: dict[str, Any]  # how far each run of metrics had come
    iterations: int | None
    backward_passes: int
    has_gradients: bool  # that the next update needs
    has_graph: bool  # a forward pass may be waiting for its backward pass
    trainer: Any = None  # the place in a trainer's own loop, if the last loop is one
    fetches: list[Fetch] = field(default_factory=list)  # since then
    is_left: bool = False  # the program has gone on from the top
    fetched_bytes: int = 0

    @property
    def is_between_steps(self) -> bool:
        return not self.has_gradients and not self.has_graph

    def needs(self, fetch: Fetch) -> bool:
        """Whether the item has to be given again. Any other loop begins again, and so fetches it again."""
        if any(each.loop is None or each.loop in self.loops for each in fetch.inside):
            return False
        return fetch.loop is None or fetch.loop in self.loops

    def add(self, fetch: Fetch) -> bool:
        """Return False once the mark holds too much to be worth keeping."""
        self.fetches.append(fetch)
        self.fetched_bytes += fetch.size
        return len(self.fetches) == 1 or (
            len(self.fetches) <= _MOST_FETCHES and self.fetched_bytes <= _MOST_FETCHED_BYTES
        )


@dataclass
class Found:
    """What the variables of a loop lead to."""

    variables: list[dict[str, Any]]
    watched: list[Watched]
    iterators: dict[int, Any]
    has_optimizer: bool


def look_around(loop: Loop, has_trained: bool) -> Found:
    """Find what the loop can change. This reuses the searches for values that have not been replaced."""
    site = loop.site
    site.marks_taken += 1
    is_due = site.marks_taken & (site.marks_taken - 1) == 0 or site.marks_taken % 256 == 0
    known = {} if is_due else site.watched  # objects gain attributes, so they are searched again at times
    site.watched = {}
    variables = []
    watched: dict[Any, Watched] = {}
    searches = []
    for depth, frame in enumerate((*(each for each, _ in loop.callers), loop.frame)):
        scope = frame.f_globals
        read, assigned = globals_of(frame.f_code)
        # Keeping a temporary, such as the last batch's logits, would only raise the peak of memory.
        temporaries = site.temporaries if frame is loop.frame else ()
        own = {
            name: value
            for name, value in frames.variables_of(frame).items()
            if name not in temporaries or is_atom(value)
        }
        variables.append(own)
        if assigned:
            carried = [
                name for name in assigned if name not in temporaries or is_atom(scope.get(name, scope))
            ]
            watched[depth] = Variables(scope, carried)
        reached = {name: scope[name] for name in read if name in scope and name not in temporaries}
        for name, value in {**reached, **own}.items():
            if not is_atom(value):
                earlier, search = known.get((depth, name), (site, None))
                search = search if earlier is value else Search(value)
                site.watched[depth, name] = value, search
                searches.append(search)
    has_optimizer = has_trained or any(search.has_optimizer for search in searches)
    iterators: dict[int, Any] = {}
    for search in searches:
        watched.update(search.watched)
        watched.update({} if has_optimizer else search.parameters)
        iterators.update(search.iterators)
    return Found(variables, list(watched.values()), iterators, has_optimizer)


def forget_batches(site: Site) -> None:
    """The searches of a loop that has ended must not keep an outer iteration's tensors alive."""
    kept = site.watched.items()
    site.watched = {key: entry for key, entry in kept if not is_a(entry[0], (torch.Tensor, *_CONTAINERS))}
