"""A DataLoader that gives each data-parallel rank its own share of a data set."""

from __future__ import annotations

import json
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ezpz_nb.dist import randomness, world
from ezpz_nb.dist.logs import notice
from ezpz_nb.protocol.errors import UsageError

_EPOCHS_APART = 100_003


class _Share(Sampler):
    """One rank's indices: every `size`th of an order that all ranks share."""

    start = 0  # how many of them a resumed pass leaves out

    def __init__(self, length: int, rank: int, size: int, shuffle: bool, seed: int, even: bool) -> None:
        self.total = length - length % size if even else length
        self.length, self.rank, self.size, self.shuffle, self.seed = length, rank, size, shuffle, seed
        self.even, self.epoch = even, 0

    def __len__(self) -> int:
        return len(range(self.rank, self.total, self.size))

    def __iter__(self) -> Iterator[int]:
        order: Any = range(self.length)
        if self.shuffle:
            generator = torch.Generator().manual_seed((self.seed * 1_000_003 + self.epoch) % 2**63)
            order = torch.randperm(self.length, generator=generator).tolist()
        return iter(order[self.rank : self.total : self.size][self.start :])

    def describe(self) -> str:
        """Checkpoints find a loader by this text, so it must not change."""
        order = f"seed={self.seed}" if self.shuffle else "shuffle=False"
        return f"{self.length} samples ({order}{'' if self.even else ', even=False'})"


class ShardedLoader(DataLoader):
    """Each pass has a new order, on which the ranks agree without talking.

    With `even`, up to `size - 1` samples are left out of a pass, so that all ranks take the same number of
    steps. Without it every sample is seen exactly once, as evaluation needs.
    """

    _positions: Positions
    _number: int
    _open: list[int] | None = None  # the epoch and the samples handed out, of the pass in use
    _rest: tuple[int, int] | None = None  # the same, of a saved pass that the next one is to finish
    _trained: list[int] | None = None  # `_open` at the last step
    _began = False
    _noted = 0  # the world's count of faults when `_faults` last moved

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
        self._faults, self._noted = 0, world.count_faults()
        super().__init__(dataset, sampler=self._share, **loader_options)
        Positions().add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        DataLoader.__init__(self, state["dataset"])  # supplies what a pickle leaves out, such as the iterator
        vars(self).update(state)
        self._go_to(self._position())
        self._positions.add(self, self._number)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. If that is the pass that was saved half done, it still goes on."""
        self._catch_up()
        if self._rest is None or self._rest[0] != epoch:
            self._epoch, self._rest = epoch, None

    def _start_afresh(self) -> None:
        """A fault has left the ranks at different places, so all go on from an order that none has used."""
        self._faults += max(1, world.count_faults() - self._noted)  # one from an older snapshot catches up
        self._noted = world.count_faults()
        self._epoch = self._faults * _EPOCHS_APART
        self._open = self._rest = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self._catch_up() and not self._began:
            self._positions.report_stranger(self)
        return _Pass(self)

    def _begin(self) -> tuple[Iterator[Any], list[int]]:
        """Start a pass. Return torch's iterator, and the epoch and the number of samples handed out."""
        # New workers draw a seed. An unbroken run has made that draw already, if it would keep its workers.
        drawn = self._rest is not None or (self._began and self.persistent_workers)
        if self._rest is None:
            self._rest = (self._epoch, 0)
            self._epoch += 1
        place, self._rest = list(self._rest), None
        self._share.epoch, self._share.start = place
        with _undoing_draws(self.generator) if drawn else nullcontext():
            batches = super().__iter__()
        self._open, self._began = place, True
        return batches, place

    def _position(self) -> dict[str, Any]:
        rest = self._rest or (self._open and tuple(self._open))
        return {"epoch": self._epoch, "rest": rest, "began": self._began, "faults": self._faults}

    def _go_to(self, position: dict[str, Any]) -> None:
        self._epoch, self._rest, self._began = position["epoch"], position["rest"], position["began"]
        self._faults = max(self._faults, position["faults"])
        self._open = self._trained = None

    def _catch_up(self) -> bool:
        position = self._positions.take(self)
        if position:
            self._go_to(position)
        return bool(position)


class _Pass:
    """Counts what the loop has been given, since workers read ahead of that."""

    _place: list[int] | None = None

    def __init__(self, loader: ShardedLoader) -> None:
        self._loader, self._unused = loader, True
        self._batches, self._place = loader._begin()

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        # A loop that is under way ignores a load: one that loads at every batch would otherwise never end.
        if (position := loader._positions.take(loader)) and self._unused:
            loader._go_to(position)
            self._batches, self._place = loader._begin()
        assert self._place is not None
        loader._open, self._unused = self._place, False
        try:
            batch = next(self._batches)
        except Exception as error:  # a batch that raised is used up too; one that Stop waited for is not
            self._place[1] += loader.batch_size or 1
            if isinstance(error, StopIteration):
                loader._open = None
            raise
        self._place[1] += loader.batch_size or 1
        return batch

    def __del__(self) -> None:
        if self._loader._open is self._place:  # the loop was left early
            self._loader._open = None


class Positions:
    """Where a backend's loaders stand. A loaded position waits here until its loader is next used."""

    def __init__(self, made: int = 0, loaded: dict[Any, Any] | None = None) -> None:
        self._made, self._loaded = made, dict(loaded or {})
        self._loaders: weakref.WeakValueDictionary[int, ShardedLoader] = weakref.WeakValueDictionary()
        self._reported = False
        world.watch_loaders(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Positions, (self._made, self._loaded)  # loaders add themselves as they are unpickled

    def add(self, loader: ShardedLoader, number: int | None = None) -> None:
        if number is None or number in self._loaders:
            number = self._made = self._made + 1
        loader._positions, loader._number = self, number
        self._loaders[number] = loader

    def state_dict(self) -> dict[Any, Any]:
        return {**{self._name(each): each._position() for each in self._loaders.values()}, **self._loaded}

    def load_state_dict(self, state: dict[Any, Any], same_shares: bool) -> None:
        """With other shares, a pass that was half done starts again."""
        self._loaded, self._reported = dict(state), False
        for name, position in state.items():
            if position["rest"] and not same_shares:
                self._loaded[name] = {**position, "epoch": position["rest"][0], "rest": None}

    def note_step(self) -> None:
        for loader in self._loaders.values():
            loader._trained = loader._open

    def left_early(self) -> bool:
        """Whether the last step was in a pass that its loop has since left half done."""
        return any(
            each._trained and each._trained is not each._open and each._trained[1] < len(each._share)
            for each in self._loaders.values()
        )

    def describe(self) -> dict[str, str]:
        return {repr(name): json.dumps(position) for name, position in self.state_dict().items()}

    def after_fault(self, agreed: Collection[str]) -> None:
        self._loaded = {name: position for name, position in self._loaded.items() if repr(name) in agreed}
        for loader in list(self._loaders.values()):
            if repr(self._name(loader)) not in agreed:
                loader._start_afresh()

    def take(self, loader: ShardedLoader) -> dict[str, Any] | None:
        return self._loaded.pop(self._name(loader), None) if self._loaded else None

    def report_stranger(self, loader: ShardedLoader) -> None:
        """Say so if a loader that the checkpoint does not know starts, while a saved pass has no loader."""
        present = {self._name(each) for each in self._loaders.values()}
        lost = [
            name[0] for name, position in self._loaded.items() if position["rest"] and name not in present
        ]
        if lost and not self._reported and loader._share.rank == 0:
            notice(
                f"The loader of {loader._share.describe()} starts from its beginning: "
                f"the checkpoint's half-done pass is of a loader of {lost[0]}."
            )
            self._reported = True

    def _name(self, loader: ShardedLoader) -> tuple[str, int]:
        """What fixes its order, so that an evaluation's loader never gets the position of the training's."""
        kind = loader._share.describe()
        older = [each for number, each in self._loaders.items() if number < loader._number]
        return kind, sum(each._share.describe() == kind for each in older)


@contextmanager
def _undoing_draws(generator: torch.Generator | None) -> Iterator[None]:
    source: Any = generator or randomness
    state = source.get_state()
    try:
        yield
    finally:
        source.set_state(state)
