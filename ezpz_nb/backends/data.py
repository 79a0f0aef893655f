"""A DataLoader that gives each data-parallel rank its own share of a data set, and can resume mid-epoch.

A "pass" is one iteration over a loader. Snapshots pickle these classes, so do not rename attributes.
"""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from ezpz_nb import frameworks
from ezpz_nb.backends.repeating import Recording
from ezpz_nb.dist import randomness, world
from ezpz_nb.dist.logs import notice
from ezpz_nb.protocol.errors import UsageError

# After the nth fault, a loader jumps to this number times n as its epoch, which no rank can have used yet.
_EPOCHS_PER_FAULT = 100_003
# A loader looks its backend up here. If it held on to it, a pickle of the loader would have the model too.
backends: weakref.WeakSet[Any] = weakref.WeakSet()


class _Share(Sampler):
    """One rank's indices: every `size`th of an order that all ranks share."""

    start = 0  # how many of this rank's indices a resumed pass skips

    def __init__(self, length: int, rank: int, size: int, shuffle: bool, seed: int, even: bool) -> None:
        self.total = length - length % size if even else length
        self.length = length
        self.rank = rank
        self.size = size
        self.shuffle = shuffle
        self.seed = seed
        self.even = even
        self.epoch = 0

    def __len__(self) -> int:
        return len(range(self.rank, self.total, self.size))

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices()[self.start :])

    def indices(self) -> Any:
        order: Any = range(self.length)
        if self.shuffle:
            generator = torch.Generator().manual_seed((self.seed * 1_000_003 + self.epoch) % 2**63)
            order = torch.randperm(self.length, generator=generator).tolist()
        return order[self.rank : self.total : self.size]

    def is_short(self) -> bool:
        """Whether other ranks have one sample more."""
        return len(self) * self.size < self.total

    def describe(self) -> str:
        """Checkpoints find a loader by this text, so it must not change."""
        order = f"seed={self.seed}" if self.shuffle else "shuffle=False"
        uneven = "" if self.even else ", even=False"
        return f"{self.length} samples ({order}{uneven})"


class _EqualBatches(BatchSampler):
    """As many batches on every rank, since a forward pass may be collective. `batch_size` is at least 2.

    A rank that is one sample short leaves a gap before its last sample, so that its last batch is not empty.
    """

    sampler: _Share

    def __len__(self) -> int:
        share = self.sampler
        if self.drop_last:
            return share.total // share.size // self.batch_size
        return math.ceil(share.total / share.size / self.batch_size) if len(share) else 0

    def __iter__(self) -> Iterator[list[int]]:
        share = self.sampler
        places = list(share.indices())
        if self.drop_last:
            del places[share.total // share.size :]
        elif places and share.is_short():
            places.insert(-1, None)
        places = places[share.start :]
        for batch in BatchSampler(places, self.batch_size, self.drop_last):
            yield [index for index in batch if index is not None]


class ShardedLoader(DataLoader):
    """Each pass has a new order, which every rank computes without communication.

    With `even`, up to `size - 1` samples are left out of a pass, so that all ranks take the same number of
    steps. Without it every sample is seen exactly once, as evaluation needs. The ranks still have as many
    batches, unless a batch is one sample. A rank with one fewer then repeats its calls of a sharded model.
    """

    _positions: Positions
    _number: int  # the order in which the backend's loaders were made
    _epoch: int  # the epoch of the next pass
    _faults: int  # the number of faults, as of the last jump to an unused epoch
    _noted = 0  # `world.count_faults()` when `_faults` last changed
    _open: list[int] | None = None  # [epoch, samples yielded] of the pass in progress
    _rest: tuple[int, int] | None = None  # (epoch, samples yielded) of a saved pass, which the next resumes
    _trained: list[int] | None = None  # the value of `_open` at the backend's last step
    _began = False  # whether any pass has begun
    _before_fault: tuple[int, tuple[int, int] | None] | None = None  # `_epoch` and `_rest` before a jump

    def __init__(
        self,
        dataset: Any,
        rank: int,
        size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        even: bool = True,
        **loader_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise UsageError(
                "Only a data set with a length and indices can be shared out: split a stream yourself, "
                "by ezpz.tp.get_data_parallel_rank()."
            )
        if even and len(dataset) < size:
            raise UsageError(f"{len(dataset)} sample(s) are too few for {size} data-parallel ranks.")
        self._share = _Share(len(dataset), rank, size, shuffle, seed, even)
        self._epoch = 0
        self._faults = 0
        self._noted = world.count_faults()
        super().__init__(dataset, sampler=self._share, **loader_options)
        if not even and (self.batch_size or 1) > 1:
            # DataLoader takes either this or a batch_size, which users and frameworks read.
            vars(self)["batch_sampler"] = _EqualBatches(self._share, self.batch_size or 1, self.drop_last)
        Positions().add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        DataLoader.__init__(self, state["dataset"])  # supplies what a pickle leaves out, such as the iterator
        vars(self).update(state)
        self._go_to(self._position())
        self._positions.add(self, self._number)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. If a loaded checkpoint was half-way through this epoch, resume it."""
        self._apply_loaded_position()
        if self._rest is None or self._rest[0] != epoch:
            self._epoch = epoch
            self._rest = None

    def go_on_after(self, epoch: int, samples: int) -> Iterator[Any] | None:
        """Return the rest of a pass of which so many samples are taken, if those divide evenly."""
        if samples % self._share.size:
            return None
        self._apply_loaded_position()
        self._epoch = epoch + 1
        self._rest = (epoch, samples // self._share.size)
        return iter(self)

    def _skip_to_unused_epoch(self) -> None:
        """Jump to an epoch that no rank has used, because a fault left the ranks at different positions."""
        # A loader that was restored from an older snapshot may have missed several faults.
        self._before_fault = self._before_fault or (self._epoch, self._rest)
        self._faults += max(1, world.count_faults() - self._noted)
        self._noted = world.count_faults()
        self._epoch = self._faults * _EPOCHS_PER_FAULT
        self._open = None
        self._rest = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self._apply_loaded_position() and not self._began:
            self._positions.warn_if_position_is_unmatched(self)
        if 0 < self._share.total < self._share.size and self._sharded_model() is not None:
            raise UsageError(
                f"Every rank must call a sharded model, and {self._share.total} sample(s) are too few for "
                f"{self._share.size} ranks: use ezpz.predict, which takes any number."
            )
        return _Pass(self)

    def _sharded_model(self) -> Any:
        """Return the model of the backend that made this loader, if it is sharded."""
        makers = [each for each in backends if getattr(each, "_positions", None) is self._positions]
        model = makers[0].model if makers else None
        return model if model is not None and frameworks.is_sharded(model) else None

    def _begin_pass(self) -> tuple[Iterator[Any], list[int]]:
        """Start a pass. Return torch's iterator, and [epoch, samples yielded]."""
        # torch draws a seed when it creates an iterator. An uninterrupted run would not draw one here if it
        # were in mid-pass, or if it reused persistent workers. In those cases the draw must be undone.
        self._before_fault = None
        undo_draw = self._rest is not None or (self._began and self.persistent_workers)
        if self._rest is None:
            place = [self._epoch, 0]
            self._epoch += 1
        else:
            place = list(self._rest)
            self._rest = None
        self._share.epoch, self._share.start = place
        with _preserving_random_state(self.generator) if undo_draw else nullcontext():
            batches = super().__iter__()
        self._open = place
        self._began = True
        return batches, place

    def _position(self) -> dict[str, Any]:
        rest: tuple[int, ...] | None = self._rest
        if rest is None and self._open is not None:
            rest = tuple(self._open)
        return {"epoch": self._epoch, "rest": rest, "began": self._began, "faults": self._faults}

    def _go_to(self, position: dict[str, Any]) -> None:
        self._epoch = position["epoch"]
        self._rest = position["rest"]
        self._began = position["began"]
        self._faults = max(self._faults, position["faults"])
        self._open = None
        self._trained = None

    def _apply_loaded_position(self) -> bool:
        """Move to the position that a loaded checkpoint has for this loader. Return whether it had one."""
        position = self._positions.pop_loaded(self)
        if position:
            self._go_to(position)
        return bool(position)


class _Pass:
    """A loader's iterator. It counts the samples that the loop has received, since workers read ahead."""

    _place: list[int] | None = None
    _recording: Recording | None = None  # of the last batch, if other ranks have one more

    def __init__(self, loader: ShardedLoader) -> None:
        self._loader = loader
        self._unused = True  # no batch has been requested yet
        self._batches, self._place = loader._begin_pass()

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        # A pass that has begun discards a loaded position. Otherwise a loop that loads a checkpoint at every
        # batch would never end.
        position = loader._positions.pop_loaded(loader)
        if position and self._unused:
            loader._go_to(position)
            self._batches, self._place = loader._begin_pass()
        assert self._place is not None
        if loader._rest == tuple(self._place):  # a snapshot has brought back both the loader and this pass
            loader._rest = None
        loader._open = self._place
        self._unused = False
        try:
            batch = next(self._batches)
        except Exception as error:
            # A batch that raised counts as consumed. One that was interrupted by Stop does not.
            self._place[1] += loader.batch_size or 1
            if isinstance(error, StopIteration):
                loader._open = None
                self._join_last_batch_of_others()
            raise
        self._place[1] += loader.batch_size or 1
        share = loader._share
        is_one_short = share.is_short() and (loader.batch_size or 1) == 1
        if is_one_short and self._place[1] == len(share) and (model := loader._sharded_model()) is not None:
            self._recording = Recording(model)
        return batch

    def _join_last_batch_of_others(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()
            if self._loader._trained is not self._place:  # a backward pass could not be repeated
                recording.repeat()

    def __del__(self) -> None:
        if self._recording:
            self._recording.stop()
        if self._loader._open is self._place:  # the loop was left early
            self._loader._open = None


def progress_of(iterator: Any) -> tuple[ShardedLoader, int, int] | None:
    """Return the loader, the epoch and the samples that all ranks have taken, if this is a loader's pass."""
    if type(iterator) is not _Pass or iterator._place is None:
        return None
    epoch, samples = iterator._place
    return iterator._loader, epoch, samples * iterator._loader._share.size


class Positions:
    """The positions of a backend's loaders. A loaded one is stored here until its loader is next used."""

    def __init__(self, made: int = 0, loaded: dict[Any, Any] | None = None) -> None:
        self._made = made  # how many loaders have been added
        self._loaded = dict(loaded or {})
        self._loaders: weakref.WeakValueDictionary[int, ShardedLoader] = weakref.WeakValueDictionary()
        self._reported = False
        world.watch_loaders(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Positions, (self._made, self._loaded)  # loaders add themselves as they are unpickled

    def add(self, loader: ShardedLoader, number: int | None = None) -> None:
        if number is None or number in self._loaders:
            self._made += 1
            number = self._made
        loader._positions = self
        loader._number = number
        self._loaders[number] = loader

    def state_dict(self) -> dict[Any, Any]:
        current = {self._name(loader): loader._position() for loader in self._loaders.values()}
        return {**current, **self._loaded}

    def load_state_dict(self, state: dict[Any, Any], same_shares: bool) -> None:
        """Without `same_shares`, the data is now divided differently, so a half-done pass starts again."""
        self._loaded = dict(state)
        self._reported = False
        for name, position in state.items():
            if position["rest"] and not same_shares:
                self._loaded[name] = {**position, "epoch": position["rest"][0], "rest": None}

    def note_step(self) -> None:
        for loader in self._loaders.values():
            loader._trained = loader._open

    def left_early(self) -> bool:
        """Whether the last step was in a pass that its loop has since left half done."""
        for loader in self._loaders.values():
            if loader._trained and loader._trained is not loader._open:
                _, samples_yielded = loader._trained
                if samples_yielded < len(loader._share):
                    return True
        return False

    def describe(self) -> dict[str, str]:
        return {repr(name): json.dumps(position) for name, position in self.state_dict().items()}

    def after_fault(self, agreed: Collection[str]) -> None:
        """Move each loader to an unused epoch, unless `agreed` says that it is in step on all ranks."""
        self._loaded = {name: position for name, position in self._loaded.items() if repr(name) in agreed}
        for loader in list(self._loaders.values()):
            if repr(self._name(loader)) not in agreed:
                loader._skip_to_unused_epoch()

    def undo_fault(self) -> None:
        for loader in list(self._loaders.values()):
            if loader._before_fault:
                loader._epoch, loader._rest = loader._before_fault
                loader._before_fault = None

    def pop_loaded(self, loader: ShardedLoader) -> dict[str, Any] | None:
        return self._loaded.pop(self._name(loader), None) if self._loaded else None

    def warn_if_position_is_unmatched(self, loader: ShardedLoader) -> None:
        """Warn when a loader starts from its beginning while a loaded half-done pass matches no loader."""
        present = {self._name(each) for each in self._loaders.values()}
        unmatched = [
            name[0] for name, position in self._loaded.items() if position["rest"] and name not in present
        ]
        if unmatched and not self._reported and loader._share.rank == 0:
            notice(
                f"The loader of {loader._share.describe()} starts from its beginning: "
                f"the checkpoint's half-done pass is of a loader of {unmatched[0]}."
            )
            self._reported = True

    def _name(self, loader: ShardedLoader) -> tuple[str, int]:
        """Return a loader's key in a checkpoint: its description, and how many older loaders share that.

        The description holds all that determines the order of samples, so an evaluation loader never gets
        the training loader's position.
        """
        description = loader._share.describe()
        older = [each for number, each in self._loaders.items() if number < loader._number]
        older_alike = [each for each in older if each._share.describe() == description]
        return description, len(older_alike)


@contextmanager
def _preserving_random_state(generator: torch.Generator | None) -> Iterator[None]:
    source: Any = generator or randomness
    state = source.get_state()
    try:
        yield
    finally:
        source.set_state(state)
