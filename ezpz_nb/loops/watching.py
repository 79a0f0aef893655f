"""Records the small state that a loop's code can change, so that a half-done iteration can be undone.

That is counters, short lists and dicts, the attributes of the user's objects, small tensors, a model's
buffers and modes, and random generators. Parameters and optimizers are never copied.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ezpz_nb.compat.versions import changes_of
from ezpz_nb.dist import randomness
from ezpz_nb.loops.undoing import (
    ArrayChange,
    Change,
    EntryChange,
    GeneratorChange,
    ItemsChange,
    Missing,
    ModesChange,
    ValuesChange,
    is_same,
)
from ezpz_nb.state import code
from ezpz_nb.state.walking import is_a

MOST_ITEMS = 256  # of a container that is copied. Of a longer list, only what is appended is undone.
_SAMPLED_ELEMENTS = 8


class Watched:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> Any:
        raise NotImplementedError

    def compare(self, before: Any, after: Any) -> Iterable[Change]:
        raise NotImplementedError


class EntriesWatch(Watched):
    def read(self) -> Any:
        owner = self.owner
        if type(owner) is types.CellType:
            return dict(enumerate(code.cell_contents(owner)))
        return dict(owner if is_a(owner, dict) else owner.__dict__)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        for key in {**before, **after}:
            old, new = before.get(key, Missing), after.get(key, Missing)
            if old is not new:
                yield EntryChange(self.owner, old, new, key)


class Variables(EntriesWatch):
    """Some of the globals of a module, a script or the cells."""

    def __init__(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        super().__init__(owner_of(scope))
        self._scope = scope
        self._names = tuple(names)

    def read(self) -> Any:
        scope = self._scope
        return {name: scope[name] for name in self._names if name in scope}


def owner_of(scope: dict[str, Any]) -> Any:
    """Return the module with these globals, which a pickle names. Those of cells and scripts stay a dict."""
    name = scope.get("__name__", "__main__")
    module = sys.modules.get(name) if name != "__main__" else None
    return module if module is not None and vars(module) is scope else scope


class ItemsWatch(Watched):
    def read(self) -> Any:
        return list(self.owner) if len(self.owner) <= MOST_ITEMS else len(self.owner)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        if type(before) is list and type(after) is list:
            if len(before) != len(after) or not all(map(is_same, before, after)):
                yield ItemsChange(self.owner, before, after, 0)
        elif is_a(self.owner, list):
            start, end = (each if type(each) is int else len(each) for each in (before, after))
            if start < end <= len(self.owner):
                yield ItemsChange(self.owner, [], self.owner[start:end], start)


class TensorWatch(Watched):
    """It is copied only when torch has counted a change."""

    _copy: tuple[int, Any] = (-1, None)

    def read(self) -> Any:
        count = changes_of(self.owner)
        if count != self._copy[0] or self.owner.is_inference():
            self._copy = count, self.owner.flatten().clone()
        return self._copy[1]

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        if before is not after and before.shape == after.shape:
            yield ValuesChange([self.owner], before, after)


class BuffersWatch(Watched):
    """Of one dtype and device. They are always copied, since batch norm changes them uncounted."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        super().__init__(buffers)
        self._flat = [each.view(-1) for each in buffers]

    def read(self) -> Any:
        return torch.cat(self._flat)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        yield ValuesChange(self.owner, before, after)


class ArrayWatch(Watched):
    def read(self) -> Any:
        return self.owner.copy()

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        if before.shape == after.shape and before.tobytes() != after.tobytes():
            yield ArrayChange(self.owner, before, after)


class GeneratorWatch(Watched):
    def read(self) -> Any:
        return randomness.state_of(self.owner)

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        yield GeneratorChange(self.owner, before, after)


class ModesWatch(Watched):
    """They are put back even if the user has called `eval()` since, to look at the model."""

    def read(self) -> Any:
        return [each.training for each in self.owner]

    def compare(self, before: Any, after: Any) -> Iterator[Change]:
        yield ModesChange(self.owner, before, after)


class Irreversible(Exception):
    """Something has changed of which there is no copy."""


class UnchangingWatch(Watched):
    """A tensor that is too large to copy, or has a graph."""

    def __init__(self, owner: torch.Tensor, what: str) -> None:
        super().__init__(owner)
        self._what = what

    def read(self) -> Any:
        return changes_of(self.owner)

    def compare(self, before: Any, after: Any) -> Iterable[Change]:
        if before != after:
            raise Irreversible(f"{self._what} has been changed in place")
        return ()


class HandUpdatedWatch(Watched):
    """A parameter of no optimizer. A few values are read, since torch counts no change through `.data`."""

    def read(self) -> Any:
        return changes_of(self.owner), self.owner.detach().view(-1)[:_SAMPLED_ELEMENTS].clone()

    def compare(self, before: Any, after: Any) -> Iterable[Change]:
        if before[0] != after[0] or not torch.allclose(before[1], after[1], 0, 0, equal_nan=True):
            raise Irreversible("a parameter has been updated by hand")
        return ()


class Record:
    """What the watched objects and the random generators hold at one moment."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        self.watched = watched
        self.values = [each.read() for each in watched]

    def changes_until(self, later: Record) -> list[Change]:
        """This raises Irreversible if the changes cannot be undone."""
        readings = zip(self.watched, self.values, later.values)
        return [change for each, before, after in readings for change in each.compare(before, after)]

    def changes_since(self) -> list[Change]:
        return self.changes_until(Record(self.watched))
