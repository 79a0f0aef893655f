"""The iterators of loops: saving them, taking a failed fetch again, and giving out items a second time."""

from __future__ import annotations

import collections
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ezpz_nb import frameworks
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.dist import randomness
from ezpz_nb.frameworks import data_loaders
from ezpz_nb.loops.undoing import Change
from ezpz_nb.state.walking import attributes_of

_SEQUENCES: tuple[Any, ...] = (range(1), [], (), "", "é", b"", reversed([]))
_OF_SEQUENCES = {type(iter(each)) for each in _SEQUENCES}
_WRAPPERS = {enumerate, zip, map, filter, itertools.islice, itertools.count}


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


# Progress bars. tqdm's iterator is a generator, which can be neither pickled nor used after an error.


def with_bar(bar: Any, items: Iterable[Any]) -> Iterator[Any]:
    """Iterate as the bar itself would, from wherever `items` is."""
    items = iter(items)  # a DataLoader draws its seed here, so this must wait for the first fetch
    try:
        for item in items:
            yield item
            bar.update()
    finally:
        bar.close()


def _bar_and_items(generator: Any) -> tuple[Any, Any] | None:
    """Return None unless this is a bar's generator that has not ended. The items may be a whole iterable."""
    frame = generator.gi_frame
    is_ours = generator.gi_code is with_bar.__code__
    if frame is None or not (is_ours or generator.gi_code.co_name == "__iter__"):
        return None
    variables = frame.f_locals
    if is_ours:
        return variables["bar"], variables["items"]
    bar = variables.get("self")
    if not is_kind(bar, "tqdm", "tqdm"):
        return None
    # The iterator of a `for` statement has no name, but the generator refers to it.
    held = gc.get_referents(generator, frame)
    item = variables.get("obj")
    iterators = [each for each in held if is_iterator(each) and each is not item and each is not generator]
    inner = iterators[-1] if iterators else None
    if inner is None:
        return bar, bar.iterable
    nested = _bar_and_items(inner) if type(inner) is types.GeneratorType else None
    return nested if nested and nested[0] is bar else (bar, inner)


def stateful_again(owner: Any, state: Any) -> Iterator[Any]:
    owner.load_state_dict(state)
    return iter(owner)


def reduce(value: Any) -> Any:
    """Act as a snapshot's `reducer_override`."""
    if type(value) is not types.GeneratorType:
        return data_loaders.reduce(value)
    if value.gi_frame is None:
        return iter, ((),)
    if parts := _bar_and_items(value):
        return with_bar, parts
    owner = value.gi_frame.f_locals.get("self") if value.gi_code.co_name == "__iter__" else None
    if all(hasattr(type(owner), name) for name in ("state_dict", "load_state_dict")):
        return stateful_again, (owner, owner.state_dict())  # type: ignore[union-attr]
    raise TypeError(f"it holds the generator {value.__qualname__}(), which cannot be saved")


class Position:
    """Where an iterator is before a fetch. After an error in the fetch, it may have lost items, or ended."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.inner: list[Position] = []
        self._reduced: Any = None
        self._bar = None
        self._in_loader = None
        kind = type(iterator)
        if kind is Repeating:
            self.inner = [Position(iterator.iterator)]
        elif kind in _OF_SEQUENCES or kind in _WRAPPERS:
            try:
                self._reduced = iterator.__reduce__()
            except TypeError:  # from Python 3.14, the iterators of itertools do not tell their state
                return
            self.inner = [Position(each) for each in self._reduced[1] if is_iterator(each)]
        elif kind is types.GeneratorType:
            if parts := _bar_and_items(iterator):
                self._bar = parts
                self.inner = [Position(parts[1])] if is_iterator(parts[1]) else []
        elif in_loader := data_loaders.position_of(iterator):
            self._in_loader = in_loader
        else:
            self.inner = [Position(each) for each in attributes_of(iterator).values() if _is_pass(each)]

    def all(self) -> Iterator[Position]:
        yield self
        for each in self.inner:
            yield from each.all()

    def runs_users_code(self) -> bool:
        """Whether a fetch may draw random numbers or change variables in this process."""
        kind = type(self.iterator)
        if self._in_loader:
            return not self._in_loader.loader.num_workers
        if kind is Repeating:
            return bool(self.iterator.waiting) or self.inner[0].runs_users_code()
        if kind in _OF_SEQUENCES or kind in (enumerate, zip, itertools.islice, itertools.count):
            return any(each.runs_users_code() for each in self.inner)
        return not self.inner or not self._bar or self.inner[0].runs_users_code()

    def can_be_saved(self) -> bool:
        return not any(type(each.iterator) is types.GeneratorType and not each._bar for each in self.all())

    def may_lose_items(self) -> bool:
        """Whether a fetch that raises may leave the iterator anywhere else than before."""
        return any(type(each.iterator) not in (*_OF_SEQUENCES, enumerate) for each in self.all())

    def goes_back_in_place(self) -> bool:
        has_own_count = (each._reduced and type(each.iterator) is not enumerate for each in self.all())
        return not any(has_own_count) and not any(each._bar for each in self.all())

    def go_back(self) -> Any:
        """Return an iterator that is at this position. It is the same object, wherever that is possible."""
        if self._in_loader:
            data_loaders.pause(self.iterator, self._in_loader)
        again = {id(each.iterator): each.go_back() for each in self.inner}
        if type(self.iterator) is Repeating:
            self.iterator.iterator = again[id(self.iterator.iterator)]
        if self._bar:
            bar, items = self._bar
            return with_bar(_reopened(bar), again.get(id(items), items))
        is_unharmed = type(self.iterator) is enumerate and all(key == id(each) for key, each in again.items())
        if self._reduced is None or (is_unharmed and self.iterator.__reduce__()[1][1] == self._reduced[1][1]):
            return self.iterator
        make, arguments, *state = self._reduced
        iterator = make(*(again.get(id(each), each) for each in arguments))
        if state and state[0] is not None:
            iterator.__setstate__(state[0])
        return iterator


def _is_pass(value: Any) -> bool:
    return data_loaders.position_of(value) is not None


def _reopened(bar: Any) -> Any:
    """The error has closed the bar, and tqdm has no way to open one again."""
    make, arguments = frameworks.reduce(bar)
    return make({**arguments[0], "disable": "last_print_t" not in vars(bar)})


# Giving out items again. Snapshots store these classes and their fields by name.


@dataclass
class Fetched:
    """An item that an iterator has given, or the error that it has raised, with what the fetch changed."""

    item: Any
    error: BaseException | None
    changes_to_item: list[Change]  # that the iteration has made since
    changes: list[Change]
    random: Any  # the state after the fetch, if it may have drawn numbers

    def repeat(self) -> Any:
        for change in self.changes_to_item:
            change.undo()
        for change in self.changes:
            change.redo()
        if self.random:
            randomness.set_state(self.random)
        if self.error:
            raise self.error
        return self.item


class Repeating:
    """Gives some items again, and then goes on with the iterator that gave them."""

    def __init__(self, fetched: Iterable[Fetched], iterator: Any) -> None:
        self.waiting = collections.deque(fetched)
        self.iterator = iterator

    def __iter__(self) -> Repeating:
        return self

    def __next__(self) -> Any:
        return self.waiting.popleft().repeat() if self.waiting else next(self.iterator)


def repeating(fetched: list[Fetched], iterator: Any) -> Any:
    if type(iterator) is Repeating:
        fetched, iterator = [*fetched, *iterator.waiting], iterator.iterator
    return Repeating(fetched, iterator) if fetched else iterator
