"""The place in a cell's own loops, in a form that `restore --into` can load on any number of ranks.

It holds no model and no data set. Where an iterator reads a variable, it names that, and reads the new one.
"""

from __future__ import annotations

import ast
import copy
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from ezpz_nb import frameworks
from ezpz_nb.backends import data
from ezpz_nb.frameworks import data_loaders
from ezpz_nb.history import History, resuming
from ezpz_nb.loops import iterators, names, sources
from ezpz_nb.loops.points import Point
from ezpz_nb.loops.undoing import EntryChange
from ezpz_nb.state import pickling
from ezpz_nb.state.walking import is_a, is_atom

_DEPENDS_ON_SIZE = re.compile(r"world_size|rank", re.IGNORECASE)
_MOST_ITEMS = 10_000


class CannotResize(Exception):
    """Says why the cell can go on only with the objects that it had."""


class RemainingSamples(Sampler):
    """One rank's share of the rest of an epoch that another number of ranks had begun."""

    def __init__(self, loader: Any, taken: int) -> None:
        self.loader = loader
        self.taken = taken
        sampler = loader.sampler
        whole = copy.copy(sampler)
        count = len(sampler.dataset)
        vars(whole).update(num_replicas=1, rank=0, num_samples=count, total_size=count)
        order = list(whole)
        rest = order[taken:]
        if extra := len(rest) % sampler.num_replicas:  # as the sampler itself makes the shares equal
            missing = sampler.num_replicas - extra
            rest = rest[:-extra] if sampler.drop_last else rest + (order * missing)[:missing]
        self.indices = rest[sampler.rank :: sampler.num_replicas]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


def rest_of_pass(loader: Any, epoch: int, taken: int) -> Any:
    """`taken` counts the samples of all the earlier ranks."""
    if is_a(loader, data.ShardedLoader):
        if (rest := loader.go_on_after(epoch, taken)) is None:
            raise CannotResize(f"the {taken} samples that b.loader had given do not divide among these ranks")
        return rest
    if not is_a(getattr(loader, "sampler", None), DistributedSampler) or loader.batch_size is None:
        raise CannotResize(
            "the new loader has no DistributedSampler, so its samples cannot be shared out anew"
        )
    loader.sampler.set_epoch(epoch)
    samples = RemainingSamples(loader, taken)
    batches = BatchSampler(samples, loader.batch_size, loader.drop_last)
    shortened = copy.copy(loader)
    vars(shortened).update(sampler=samples, batch_sampler=batches, persistent_workers=False)
    return iter(shortened)


def _progress_of(iterator: Any) -> tuple[Any, int, int] | None:
    """Return the loader, the epoch and the samples that all ranks have taken, if this is a loader's pass."""
    if progress := data.progress_of(iterator):
        return progress
    position = data_loaders.position_of(iterator)
    if position is None:
        return None
    loader, taken = position.loader, 0
    if type(loader.sampler) is RemainingSamples:
        loader, taken = loader.sampler.loader, loader.sampler.taken
    sampler = loader.sampler
    if not is_a(sampler, DistributedSampler) or loader.batch_size is None:
        raise CannotResize("its loader has no DistributedSampler, so its samples cannot be shared out anew")
    at_start = next(
        (values for owner, values in position.at_start.attributes if owner is sampler), vars(sampler)
    )
    return loader, at_start["epoch"], taken + position.batches * loader.batch_size * sampler.num_replicas


class _Pickler(pickling.Pickler):
    def __init__(self, file: Any, variables: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._names = {
            id(value): name for name, value in variables.items() if name not in own and not _is_plain(value)
        }

    def persistent_id(self, value: Any) -> Any:
        if id(value) not in self._names or iterators.is_iterator(value):
            return None
        return self._names[id(value)], len(value) if type(value) in (list, tuple) else None

    def reduce_tensor(self, tensor: Any) -> Any:
        raise CannotResize("its loop goes over tensors that belong to each rank")

    def reduce_object(self, value: Any) -> Any:
        if progress := _progress_of(value):
            if id(progress[0]) not in self._names:
                raise CannotResize("its loader is in no variable, so the set-up cells do not build it")
            return rest_of_pass, progress
        if is_a(value, History):
            return resuming.reduce(value)
        for reduce in (frameworks.reduce, iterators.reduce):
            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        return super().reduce_object(value)


class _Unpickler(pickling.Unpickler):
    variables: Mapping[str, Any]

    def persistent_load(self, key: tuple[str, int | None]) -> Any:
        name, length = key
        if name not in self.variables:
            raise CannotResize(f"its loop reads `{name}`, which the set-up cells have not made")
        if length is not None and len(self.variables[name]) != length:
            raise CannotResize(f"its loop goes over `{name}`, which has another length now")
        return self.variables[name]


def _is_plain(value: Any) -> bool:
    """Whether it is a number or a text, or a short container of those."""
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set):
        return len(value) <= _MOST_ITEMS and all(map(is_atom, value))
    return is_atom(value) or type(value) is range


def dump(point: Point, variables: Mapping[str, Any]) -> bytes:
    """This raises CannotResize, or whatever pickling does."""
    if not point.frames:
        raise CannotResize("its first rank had finished it")
    frame, *deeper = point.frames
    if deeper or point.trainer:
        raise CannotResize(f"it was in {frame.place.describe()}, and only a cell's own loops can go on")
    is_undone = any(type(each) is EntryChange for each in point.changes) or point.repeated
    if not point.is_at_top or is_undone or point.needs_gradients or any(loop.fetched for loop in point.loops):
        raise CannotResize("it was in the middle of an iteration")
    tree = frame.place.source.tree
    statements = [each for _, each in sources.statements_in(tree) if isinstance(each, ast.Assign)]
    for_this_size = names.assigned_by(
        each for each in statements if _DEPENDS_ON_SIZE.search(ast.unparse(each.value))
    )
    assigned = names.assigned_by([tree]) - for_this_size
    own = {name: value for name, value in variables.items() if name in assigned and _is_plain(value)}
    passes = {
        name: value for name, value in variables.items() if name in names.read_by([tree]) and _is_pass(value)
    }
    place = replace(point, frames=[replace(frame, scope=None)], changes=[], kept_in_sync=[], random=None)
    file = io.BytesIO()
    _Pickler(file, variables, passes).dump((place, own, passes))
    return file.getvalue()


def _is_pass(value: Any) -> bool:
    return iterators.is_iterator(value) and not is_a(value, io.IOBase)


def load(dumped: bytes | bytearray, variables: dict[str, Any]) -> Point:
    """This also sets the cell's counters, and those of its plain variables that the set-up has not."""
    unpickler = _Unpickler(io.BytesIO(dumped))
    unpickler.variables = variables
    point, own, passes = unpickler.load()
    place = point.frames[0].place
    counters = names.assigned_by(each.target for each in place.nodes if isinstance(each, ast.For))
    variables.update(
        {name: value for name, value in own.items() if name in counters or name not in variables}
    )
    variables.update(passes)
    point.frames[0].scope = variables
    point.drops_gradients = True
    return point
