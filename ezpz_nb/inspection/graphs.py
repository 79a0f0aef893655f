"""Counts the memory that the autograd graphs of a variable's tensors keep alive."""

from __future__ import annotations

from collections.abc import Container
from functools import cached_property
from typing import Any

import torch

from ezpz_nb.compat import saved_tensors
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import Holdings
from ezpz_nb.state.tensors import is_plain
from ezpz_nb.state.walking import is_a
from ezpz_nb.views.text import format_bytes

_MANY_NODES = 10_000  # these take megabytes, even after a backward pass has freed their tensors


class Graphs:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings

    def measure(self, tensors: list[torch.Tensor], counted: Container[object]) -> tuple[int, str]:
        """Return the bytes, and a note on them. `counted` has the places of the variable's own tensors."""
        seen: set[Any] = set()
        sizes: dict[int, int] = {}  # by storage
        slices = set()
        for tensor in reversed(tensors):  # the latest are the likeliest to have had no backward pass
            for held in saved_tensors.graph_tensors(tensor, seen):
                storage, place = held.untyped_storage(), reading.place_of(held)
                key = storage_key(storage)
                if key in self._of_models or place in counted:
                    continue
                if key not in self._of_variables:
                    sizes[key] = storage.nbytes()
                elif place not in slices:  # a batch that is a slice of the data does not count as all of it
                    slices.add(place)
                    sizes[key] = min(storage.nbytes(), sizes.get(key, 0) + reading.size_of(held))
        size = sum(sizes.values())
        at_least = "at least " if len(seen) >= saved_tensors.MOST_NODES else ""
        if size:
            return size, f"its autograd graph holds {at_least}{format_bytes(size)}"
        return 0, f"its autograd graph has {at_least}{len(seen):,} nodes" if len(seen) >= _MANY_NODES else ""

    @cached_property
    def _of_models(self) -> set[int]:
        return self._holdings.storages_of_models()

    @cached_property
    def _of_variables(self) -> set[int]:
        tensors = [each for each in self._holdings.known if is_a(each, torch.Tensor) and is_plain(each)]
        return {storage_key(each.untyped_storage()) for each in tensors if not each.requires_grad}
