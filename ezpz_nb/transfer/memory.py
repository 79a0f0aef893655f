"""Chooses which memory travels behind the tensors of one transfer, so that those which share it still do."""

from __future__ import annotations

from typing import Any, NamedTuple

from ezpz_nb.compat.storage import storage_key

Place = tuple[int, int]  # the number of a variable, and that of a storage among those which it brings
_ALIGNMENT = 16  # bytes, for the widest dtype


class View:
    """Stands in a pickle for a tensor whose memory is chosen once all the transfer's tensors are known."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach().resolve_conj().resolve_neg()


def is_small_view(tensor: Any) -> bool:
    """Whether most of its storage has other values, which need not travel."""
    return tensor.untyped_storage().nbytes() > 2 * tensor.numel() * tensor.element_size() + 4096


class PlacedView(NamedTuple):
    """Where the receiver finds a View's values."""

    place: Place
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def tensor(self, storages: list[list[Any]]) -> Any:
        from ezpz_nb.state.tensors import view

        variable, index = self.place
        return view(storages[variable][index], self.dtype, self.offset, self.shape, self.stride)


class _Span(NamedTuple):
    """The bytes of its storage that a view reaches."""

    start: int
    end: int
    number: int
    variable: int
    tensor: Any


class TensorMemory:
    def __init__(self, variable_count: int) -> None:
        self.storages: list[list[Any]] = [[] for _ in range(variable_count)]
        self._places: dict[int, Place] = {}  # by storage
        self._spans: dict[int, list[_Span]] = {}  # by storage
        self._view_count = 0

    def add_storage(self, storage: Any, variable: int) -> Place:
        """Have all of it travel."""
        key = storage_key(storage)
        if key not in self._places:
            self._places[key] = variable, len(self.storages[variable])
            self.storages[variable].append(storage)
        return self._places[key]

    def add_view(self, view: View, variable: int) -> int:
        """Return the number under which `place_views` will give it."""
        tensor, number = view.tensor, self._view_count
        self._view_count += 1
        first = end = tensor.storage_offset()
        if tensor.numel():
            end += 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
        span = _Span(first * tensor.element_size(), end * tensor.element_size(), number, variable, tensor)
        self._spans.setdefault(storage_key(tensor.untyped_storage()), []).append(span)
        return number

    def place_views(self, variable: int) -> dict[int, PlacedView]:
        """Choose the memory for the views of each storage of which this variable had the first view."""
        placed: dict[int, PlacedView] = {}
        for key, spans in self._spans.items():
            if spans[0].variable != variable:
                continue
            if key in self._places or not all(is_small_view(span.tensor) for span in spans):
                placed.update(self._place(spans, spans[0].tensor.untyped_storage(), 0, variable))
            else:
                for group in _overlapping(spans):
                    placed.update(self._place_in_copy(group, variable))
        return placed

    def _place_in_copy(self, spans: list[_Span], variable: int) -> dict[int, PlacedView]:
        from ezpz_nb.state.tensors import as_byte_tensor

        if len(spans) == 1:
            copy = spans[0].tensor.to("cpu", copy=True)
            return self._place([spans[0]._replace(tensor=copy)], copy.untyped_storage(), 0, variable)
        storage = spans[0].tensor.untyped_storage()
        start, end = spans[0].start, max(span.end for span in spans)
        if 2 * (end - start) >= storage.nbytes():  # a copy would spare too little
            return self._place(spans, storage, 0, variable)
        start -= start % _ALIGNMENT
        copy = as_byte_tensor(storage)[start:end].to("cpu", copy=True)
        return self._place(spans, copy.untyped_storage(), start, variable)

    def _place(
        self, spans: list[_Span], storage: Any, skipped_bytes: int, variable: int
    ) -> dict[int, PlacedView]:
        place, placed = self.add_storage(storage, variable), {}
        for span in spans:
            tensor = span.tensor
            offset = tensor.storage_offset() - skipped_bytes // tensor.element_size()
            placed[span.number] = PlacedView(
                place, tensor.dtype, offset, tuple(tensor.shape), tensor.stride()
            )
        return placed


def _overlapping(spans: list[_Span]) -> list[list[_Span]]:
    groups: list[list[_Span]] = []
    end = 0
    for span in sorted(spans, key=lambda each: each.start):
        if span.start >= end:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span.end)
    return groups
