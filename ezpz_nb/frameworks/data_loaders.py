"""Notes how far a pass over a DataLoader has come, so that it can go on with new workers or in a new process.

A pass is begun again from the random state and the sampler that it began with, and its indices are skipped
without reading their samples. Each worker sends its random state along with a batch, and a new worker starts
from that. Only an IterableDataset has to be read again, since it has no indices.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info

from ezpz_nb.compat.abilities import RESUME_LOADERS
from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import randomness
from ezpz_nb.frameworks.hooking import Hook, wrap_method
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.state.digests import digest
from ezpz_nb.state.walking import attributes_of, is_a, is_atom

_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 32
_LEFT_EARLY = "its persistent workers had read ahead in a pass that was left early"
WorkerStates = dict[int, bytes]  # the pickled random state of each worker that has sent one
# Called when a pass reuses persistent workers, which ends the pass before it.
on_reuse: list[Callable[[], None]] = []


def install() -> None:
    if RESUME_LOADERS.on:
        wrap_method(DataLoader, "_get_iterator", _make_iterator)
        wrap_method(dataloader._MultiProcessingDataLoaderIter, "_process_data", _take_from_worker)


def _parts_of(value: Any, depth: int = _SEARCH_DEPTH) -> Iterator[Any]:
    """Yield a sampler or a data set, and the objects inside it."""
    yield value
    is_short_list = type(value) in (list, tuple) and len(value) <= _SEARCH_WIDTH
    for part in (value if is_short_list else attributes_of(value).values()) if depth else ():
        if not is_atom(part) and not is_a(part, DataLoader):
            yield from _parts_of(part, depth - 1)


class SamplerState:
    """All that decides the order of a pass: random states, and plain attributes such as a sampler's epoch."""

    def __init__(self, loader: Any) -> None:
        self.random = randomness.get_state(portable=False)
        self.generators = []
        self.attributes = []
        owners = [loader._index_sampler, loader.generator]
        if is_a(loader.dataset, IterableDataset):
            owners.append(loader.dataset)
        for part in {id(part): part for owner in owners for part in _parts_of(owner, 2)}.values():
            if randomness.is_generator(part):
                self.generators.append((part, randomness.state_of(part)))
            elif hasattr(type(part), "__iter__"):
                plain = {name: value for name, value in attributes_of(part).items() if is_atom(value)}
                self.attributes += [(part, plain)] if plain else []

    def apply(self) -> None:
        randomness.set_state(self.random)
        for generator, state in self.generators:
            randomness.set_state_of(generator, state)
        for owner, attributes in self.attributes:
            vars(owner).update(attributes)


@dataclass(frozen=True)
class Position:
    """How far a pass has come. Snapshots store these fields by name."""

    loader: Any
    at_creation: SamplerState  # when the iterator was made, which draws the seed of its workers
    at_start: SamplerState
    at_first_index: Any  # the random state, since most samplers shuffle only then
    batches: int  # that the loop has been given
    # Workers take batches in turn. These are their states after the latest whole round, and after the latest
    # batch. For an IterableDataset, the first are those from before the pass.
    workers_at_round: WorkerStates
    workers_now: WorkerStates
    drawn: int  # more than `batches`, since workers read ahead
    last_indices: Any
    problem: str = ""


class _Recorder:
    """Stands between an iterator and its loader's sampler, and so sees each pass begin and advance."""

    def __init__(self, loader: Any) -> None:
        self._sampler = loader._index_sampler
        # A loader holds on to its persistent workers, which a circle of references would keep alive.
        self._loader = weakref.ref(loader)
        self._spare = copy.copy(loader) if loader.persistent_workers else loader
        self._is_iterable = is_a(loader.dataset, IterableDataset)
        self._workers = loader.num_workers
        self.to_replay: list[SamplerState] = []  # for the next calls of `__iter__`
        self.resumes: Position | None = None
        self.starts: list[SamplerState] = []
        self.indices: Iterator[Any] = iter(())
        self.workers_at_round: WorkerStates = {}
        self.workers_now: WorkerStates = {}
        self._workers_are_random = False
        self._at_first_index: Any = None
        self._problem = ""
        self.drawn = self._received = 0
        self.last_indices = None

    @property
    def loader(self) -> Any:
        loader = self._loader()
        return self._spare if loader is None else loader

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> _Recorder:
        """An iterator with workers calls this twice as it is made, and once for each later pass."""
        if len(self.starts) > 1:
            for callback in on_reuse:
                callback()
        if self.to_replay:
            self.to_replay.pop(0).apply()
        self.starts[1:] = [SamplerState(self.loader)]
        has_read_ahead = self._workers_are_random and self._received < self.drawn
        self._problem = _LEFT_EARLY if has_read_ahead else ""
        self.indices = iter(self._sampler)
        self.workers_at_round = self.workers_now
        self._at_first_index = None
        self.drawn = self._received = 0
        return self

    def __next__(self) -> Any:
        self.begin()
        self.last_indices = next(self.indices)
        self.drawn += 1
        return self.last_indices

    def begin(self) -> None:
        """Note the random state before the first index, or put it back and skip what has been read."""
        if self._at_first_index is not None:
            return
        position, self.resumes = self.resumes, None
        if position and position.at_first_index:
            randomness.set_state(position.at_first_index)
        self._at_first_index = randomness.get_state(portable=False)
        if position and not self._is_iterable:
            whole_rounds = position.batches - position.batches % max(self._workers, 1)
            for self.last_indices in itertools.islice(self.indices, whole_rounds):  # noqa: B020
                self.drawn += 1
            self._received = self.drawn

    def count_batch(self, worker: int | None, state: bytes | None) -> None:
        self._received += 1
        if worker is not None and state is not None:
            self._workers_are_random = self._workers_are_random or worker in self.workers_now
            self.workers_now = {**self.workers_now, worker: state}
        if self._received % self._workers == 0 and not self._is_iterable:
            self.workers_at_round = self.workers_now
            self._problem = ""

    @property
    def batches(self) -> int:
        return self._received if self._workers else self.drawn

    def position(self) -> Position:
        is_in_order = not self._workers or getattr(self.loader, "in_order", True)
        return Position(
            self.loader,
            self.starts[0],
            self.starts[-1],
            self._at_first_index,
            self.batches,
            self.workers_at_round,
            self.workers_now,
            self.drawn,
            self.last_indices,
            self._problem if is_in_order else "its batches come in no fixed order",
        )


class _LoaderForIterator:
    """What torch's iterator reads of a loader, with the recorder and the workers' functions in place."""

    def __init__(self, loader: Any, recorder: _Recorder) -> None:
        self._loader = loader
        self._index_sampler = recorder
        if loader.num_workers:
            self.collate_fn = functools.partial(_collate, loader.collate_fn)
            self.worker_init_fn = functools.partial(
                _start_worker, loader.worker_init_fn, recorder.workers_now
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _make_iterator(method: Hook, loader: Any, /) -> Any:
    return pass_on(method, _LoaderForIterator(loader, _Recorder(loader)))


def _take_from_worker(method: Hook, iterator: Any, /, *arguments: Any) -> Any:
    recorder = iterator._index_sampler
    if type(recorder) is not _Recorder:
        return pass_on(method, iterator, *arguments)
    worker = state = None
    try:
        batch, worker, state = pass_on(method, iterator, *arguments)
    finally:  # a batch that raises has had its turn too
        recorder.count_batch(worker, state)
    return batch


# In a worker

_worker: dict[str, Any] = {}


def _generators_of_dataset() -> list[Any]:
    info: Any = get_worker_info()
    return [part for part in _parts_of(info.dataset) if randomness.is_generator(part)]


def _start_worker(start: Callable[[int], None] | None, states: WorkerStates, worker: int) -> None:
    _worker.clear()
    _worker["number"] = worker
    if start:
        start(worker)
    if worker in states:
        of_process, of_generators = pickle.loads(states[worker])
        generators = _generators_of_dataset()
        if len(generators) != len(of_generators):
            raise EzpzError(_cannot_go_on("its data set makes a random generator inside each worker"))
        randomness.set_state(of_process, with_device=False)
        for generator, state in zip(generators, of_generators):
            randomness.set_state_of(generator, state)


def _collate(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, int, bytes | None]:
    """Return the batch, the worker's number, and its random state if that has changed."""
    batch = collate(samples)
    if "generators" not in _worker:
        _worker["generators"] = _generators_of_dataset()
    of_process = randomness.get_state(portable=False, with_device=False)
    state = randomness.to_bytes((of_process, [*map(randomness.state_of, _worker["generators"])]))
    has_changed = state != _worker.get("state")
    _worker["state"] = state
    return batch, _worker["number"], state if has_changed else None


# Going on


def _cannot_go_on(reason: str) -> str:
    return f"This pass over a DataLoader cannot go on from its batch, because {reason}. Begin a new pass."


class PausedPass:
    """An iterator that has no workers yet. At its first use, it turns into torch's own."""

    position: Position

    def __iter__(self) -> PausedPass:
        return self

    def __len__(self) -> int:
        return len(self.position.loader)

    def __next__(self) -> Any:
        position = self.position
        if position.problem:
            raise EzpzError(_cannot_go_on(position.problem))
        present = SamplerState(position.loader)
        try:
            self._catch_up(position)
        except BaseException:
            pause(self, position)
            raise
        finally:
            present.apply()
        return next(self)

    def _reset(self, loader: Any) -> None:
        """A loader with persistent workers calls this to begin its next pass."""
        position = self.position
        recorder = _Recorder(loader)
        recorder.workers_now = position.workers_now
        recorder.to_replay = [position.at_creation, SamplerState(loader)]
        self._become_torchs(loader, recorder)

    def _become_torchs(self, loader: Any, recorder: _Recorder) -> None:
        """Variables and loops hold this very object, so it is changed in place."""
        kind = dataloader._MultiProcessingDataLoaderIter if loader.num_workers else None
        vars(self).clear()
        self.__class__ = kind or dataloader._SingleProcessDataLoaderIter  # type: ignore[assignment]
        self.__init__(_LoaderForIterator(loader, recorder))  # type: ignore[misc,call-arg]

    def _catch_up(self, position: Position) -> None:
        loader = position.loader
        recorder = _Recorder(loader)
        recorder.workers_now = position.workers_at_round
        recorder.to_replay = [position.at_creation] if loader.num_workers else []
        recorder.to_replay.append(position.at_start)
        recorder.resumes = position if position.drawn else None
        self._become_torchs(loader, recorder)
        if position.drawn:
            recorder.begin()
        before_reading = randomness.to_bytes(randomness.get_state(portable=False))
        for _ in range(position.batches - recorder.batches):
            with contextlib.suppress(Exception):  # the loop has dealt with that error, and has gone on
                next(self)
        vars(self)["_num_yielded"] = position.batches
        if is_a(loader.dataset, IterableDataset):
            if before_reading != randomness.to_bytes(randomness.get_state(portable=False)):
                raise EzpzError(_cannot_go_on("its data set shares its random generator with the training"))
        elif recorder.drawn != position.drawn or digest(recorder.last_indices) != digest(
            position.last_indices
        ):
            raise EzpzError(_cannot_go_on("its sampler does not give the same order again"))


def position_of(iterator: Any) -> Position | None:
    """Return None for anything but the iterator of a DataLoader."""
    if type(iterator) is PausedPass:
        return iterator.position
    if RESUME_LOADERS.on and type(iterator).__module__ == dataloader.__name__:
        recorder = vars(iterator).get("_index_sampler")
        return recorder.position() if type(recorder) is _Recorder else None
    return None


def pause(iterator: Any, position: Position) -> None:
    """End an iterator's workers, and have its next batch be the one after `position`."""
    if hasattr(iterator, "_shutdown_workers"):
        with contextlib.suppress(AttributeError):  # its constructor has failed
            iterator._shutdown_workers()
    vars(iterator).clear()
    iterator.__class__ = PausedPass
    iterator.position = position


def reduce(value: Any) -> Any:
    """Act as a snapshot's `reducer_override`. Unlike a copy, a restored loader has to go on exactly."""
    if is_a(value, DataLoader) and position_of(vars(value).get("_iterator")):
        return value.__reduce_ex__(5)
    position = position_of(value)
    if position is None:
        return NotImplemented
    return PausedPass, (), {"position": position}
