"""Chooses which memory travels behind the tensors of one move, so that those which share it still do."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ezpz_nb.compat.storage import storage_key
from ezpz_nb.transfer.tensors import is_small_view

Place = tuple[int, int]  # a variable's number, and a storage's among those that it brings
_ALIGNMENT = 16  # of the widest dtype


class Layout(NamedTuple):
    place: Place
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def view(self, storages: list[list[Any]]) -> Any:
        tensor = sys.modules["torch"].empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(storages[self.place[0]][self.place[1]], self.offset, self.shape, self.stride)


class _View(NamedTuple):
    start: int  # in bytes
    end: int
    number: int
    variable: int
    tensor: Any


class Memory:
    def __init__(self, variables: int) -> None:
        self.storages: list[list[Any]] = [[] for _ in range(variables)]
        self._places: dict[int, Place] = {}
        self._views: dict[int, list[_View]] = {}  # by storage
        self._count = 0

    def add(self, storage: Any, variable: int) -> Place:
        """It travels whole."""
        if (key := storage_key(storage)) not in self._places:
            self._places[key] = variable, len(self.storages[variable])
            self.storages[variable].append(storage)
        return self._places[key]

    def defer(self, tensor: Any, variable: int) -> int:
        """Number a tensor whose layout depends on what else travels."""
        size, first = tensor.element_size(), tensor.storage_offset()
        reach = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
        view = _View(
            first * size, (first + reach * bool(tensor.numel())) * size, self._count, variable, tensor
        )
        self._views.setdefault(storage_key(tensor.untyped_storage()), []).append(view)
        self._count += 1
        return view.number

    def settle(self, variable: int) -> dict[int, Layout]:
        """Lay out the views of the storages that this variable was the first to defer."""
        layouts: dict[int, Layout] = {}
        for key, views in self._views.items():
            if views[0].variable != variable:
                continue
            whole = key in self._places or not all(is_small_view(each.tensor) for each in views)
            for tied in [views] if whole else _overlapping(views):
                layouts.update(self._lay_out(tied, whole, variable))
        return layouts

    def _lay_out(self, tied: list[_View], whole: bool, variable: int) -> Iterator[tuple[int, Layout]]:
        storage, start = tied[0].tensor.untyped_storage(), 0
        end = max(each.end for each in tied)
        if not whole and len(tied) == 1:
            only = tied[0]
            tied = [_View(only.start, only.end, only.number, variable, only.tensor.to("cpu", copy=True))]
            storage = tied[0].tensor.untyped_storage()
        elif not whole and 2 * (end - tied[0].start) < storage.nbytes():
            start, torch = tied[0].start // _ALIGNMENT * _ALIGNMENT, sys.modules["torch"]
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            storage = raw[start:end].to("cpu", copy=True).untyped_storage()
        place = self.add(storage, variable)
        for *_, number, _, tensor in tied:
            offset = tensor.storage_offset() - start // tensor.element_size()
            yield number, Layout(place, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


def _overlapping(views: list[_View]) -> list[list[_View]]:
    groups: list[list[_View]] = []
    end = 0
    for view in sorted(views, key=lambda each: each.start):
        if view.start >= end:
            groups.append([])
        groups[-1].append(view)
        end = max(end, view.end)
    return groups
