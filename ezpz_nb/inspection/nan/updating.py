"""Takes an optimizer's update back on all its ranks, if it gave values that are not finite on any."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ezpz_nb.frameworks import RankSet
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import nested
from ezpz_nb.inspection.nan.finder import Finder
from ezpz_nb.inspection.nan.findings import Finding
from ezpz_nb.inspection.nan.ranges import Range, floats_among, is_finite
from ezpz_nb.job.hosts.resources import available_memory
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.updates import Guard
from ezpz_nb.state.tensors import has_memory, local


def _shapes_and_dtypes(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape, each.dtype) for each in tensors]


def _initialized(part: Any) -> list[torch.Tensor]:
    return [each for each in part.parameters() if not torch.nn.parameter.is_lazy(each)]


class _Copy:
    """An optimizer's parameters and state on the host, where there is more room than on a device."""

    def __init__(self) -> None:
        self._saved: list[torch.Tensor] = []
        self._tensors: list[torch.Tensor] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # each with its entries

    def take(self, part: parts.Optimizer, ranks_on_host: int) -> bool:
        """Return False if there is no room, or the state has more than tensors and numbers."""
        states = [vars(each).get("state", {}) for each in nested(part.item)]
        entries = [entry for state in states for entry in state.values()]
        values = [each for entry in entries for each in (entry.values() if type(entry) is dict else [entry])]
        if not all(isinstance(each, (torch.Tensor, int, float, type(None))) for each in values):
            return False
        tensors = map(local, reading.tensors_among([*_initialized(part), *values]))
        self._tensors = list(filter(has_memory, tensors))
        if _shapes_and_dtypes(self._tensors) != _shapes_and_dtypes(self._saved):
            self._saved = []
            if 2 * ranks_on_host * sum(map(reading.size_of, self._tensors)) > available_memory():
                return False
            self._saved = [torch.empty_like(each, device="cpu") for each in self._tensors]
        for saved, tensor in zip(self._saved, self._tensors):
            saved.copy_(tensor)
        changeable = [
            *states,
            *entries,
            *(group for each in nested(part.item) for group in each.param_groups),
        ]
        self._dicts = [(each, dict(each)) for each in changeable if isinstance(each, dict)]
        return True

    def put_back(self) -> None:
        for saved, tensor in zip(self._saved, self._tensors):
            tensor.data.copy_(saved)
        for each, entries in self._dicts:
            each.clear()
            each.update(entries)

    def let_go(self) -> None:
        self._dicts, self._tensors = [], []


class Rollback(Guard):
    def __init__(self, finder: Finder, vote: Callable[[RankSet], None], ranks_on_host: int) -> None:
        self._finder, self._vote, self._ranks_on_host = finder, vote, ranks_on_host
        self._copies: weakref.WeakKeyDictionary[Any, _Copy] = weakref.WeakKeyDictionary()
        self._copy = _Copy()  # for the update that is under way
        self._has_copy = False

    def begin(self, part: Any) -> None:
        if self._finder.error:  # the cell has caught it
            raise self._finder.error
        if not part.is_sharded:  # the ranks of a sharded optimizer have voted already
            self._vote(part.ranks)
        self._copy = self._copies.setdefault(part, _Copy())
        self._has_copy = not isinstance(part, parts.ModelWithOptimizer) and self._copy.take(
            part, self._ranks_on_host
        )
        self._finder.update = type(part.item).__name__

    def check(self, part: Any) -> None:
        self._check_parameters(part)
        if not isinstance(part, parts.ModelWithOptimizer):
            self._vote(part.ranks)

    def end(self, part: Any, finished: bool) -> None:
        self._finder.update = ""
        if self._has_copy and not finished:
            with self._finder.pause():
                self._copy.put_back()
            part.mid_update = False
        self._copy.let_go()

    def _check_parameters(self, part: Any) -> None:
        """What was excused, such as a scaler's overflow, must not have reached them."""
        finder = self._finder
        if not (finder.has_excused or finder.is_scaled):
            return
        with finder.pause():
            for tensor in floats_among(map(local, _initialized(part))):
                if not is_finite(tensor):
                    phase = "from gradients that had overflowed" if finder.is_scaled else "in its parameters"
                    raise finder.alarm(Finding(f"{finder.update}.step", Range.of(tensor), [], None, phase))
