"""A DataLoader that gives each data-parallel rank its own share of a data set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ezpz_nb.dist import world
from ezpz_nb.protocol.errors import UsageError

_EPOCHS_APART = 100_003


class _Share(Sampler):
    """One rank's indices: every `size`th of an order that all ranks share."""

    def __init__(self, length: int, rank: int, size: int, shuffle: bool, seed: int, even: bool) -> None:
        self.total = length - length % size if even else length
        self.length, self.rank, self.size, self.shuffle, self.seed = length, rank, size, shuffle, seed
        self.epoch = 0

    def __len__(self) -> int:
        return len(range(self.rank, self.total, self.size))

    def __iter__(self) -> Iterator[int]:
        order: Any = range(self.length)
        if self.shuffle:
            generator = torch.Generator().manual_seed((self.seed * 1_000_003 + self.epoch) % 2**63)
            order = torch.randperm(self.length, generator=generator).tolist()
        return iter(order[self.rank : self.total : self.size])


class ShardedLoader(DataLoader):
    """Each pass has a new order, on which the ranks agree without talking.

    With `even`, up to `size - 1` samples are left out of a pass, so that all ranks take the same number of
    steps. Without it every sample is seen exactly once, as evaluation needs.
    """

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
        super().__init__(dataset, sampler=self._share, **loader_options)
        world.watch_faults(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, as when resuming."""
        self._epoch = epoch

    def after_fault(self) -> None:
        """A failed cell may leave some ranks a pass ahead, so all go on from an order that none has used."""
        self._faults += 1
        self._epoch = self._faults * _EPOCHS_APART

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._share.epoch = self._epoch
        self._epoch += 1
        return super().__iter__()
