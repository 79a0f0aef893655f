"""Reads a snapshot's tensors in any process. It runs no pickle, so any version of torch or Python can."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import check_rank
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.blobs import Reader
from ezpz_nb.state.shards import assemble
from ezpz_nb.state.tensors import view
from ezpz_nb.system.shell import this_notebook
from ezpz_nb.views import regions


def read_snapshot(path: folders.Where | None = None, rank: int = 0) -> Mapping[str, torch.Tensor]:
    """Return a rank's tensors in a snapshot, by names such as `model.fc.weight`.

    Without a path it takes this notebook's latest, or else the folder's. Each tensor is read when it is asked
    for, onto the CPU, and whole if it was sharded.
    """
    snapshot = _latest() if path is None else folders.find(path)
    check_rank(rank, snapshot.ranks)
    if str(rank) in snapshot.stand_ins:
        raise UsageError(f"Rank {rank} was dead when {snapshot.path} was saved: choose another rank.")
    return _Tensors(snapshot, rank)


def _latest() -> folders.Snapshot:
    if not (found := folders.listed()):
        raise UsageError(f"There is no snapshot in {folders.DEFAULT_PARENT.absolute()}: give a path.")
    return folders.latest_of(this_notebook(), found) or found[-1]


class _Tensors(Mapping[str, torch.Tensor]):
    def __init__(self, snapshot: folders.Snapshot, rank: int) -> None:
        self._reader = Reader(snapshot.folder)
        self._rank = rank
        self._dead_ranks = {int(each) for each in snapshot.stand_ins}
        self._index = functools.cache(
            lambda rank: folders.read_json(snapshot.folder / folders.index_file(rank))
        )
        self._entries = self._index(rank)["tensors"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries  # Mapping's own would read the tensor

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {', '.join(dict.fromkeys(name.partition('.')[0] for name in self))}>"

    def __getitem__(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        if "whole" not in entry:
            return self._piece(self._rank, entry)
        holders = {}  # one for each block
        for rank in set(entry["team"]) - self._dead_ranks:
            if shard := self._index(rank)["tensors"].get(name):
                block = regions.block({"start": shard["at"], "size": shard["shape"], "flat": "flat" in shard})
                if regions.volume(block):
                    holders[block] = (rank, shard)
        whole = assemble(entry["whole"], entry["dtype"], "flat" in entry, holders)
        if whole.missing:
            raise UsageError(f"Some shards of {name} are not in this snapshot: read an earlier one.")
        for block, (rank, shard) in holders.items():
            whole.put(block, self._piece(rank, shard))
        return whole.tensor

    def _piece(self, rank: int, entry: dict[str, Any]) -> torch.Tensor:
        index = self._index(rank)
        blob, _ = index["storages"][str(entry["storage"])]
        storage = self._reader.storage(index["places"][blob], torch.device("cpu"))
        if not storage.nbytes() and all(entry["shape"]):
            raise UsageError("This tensor's memory had been freed: read the model that it belongs to.")
        return view(storage, getattr(torch, entry["dtype"]), entry["offset"], entry["shape"], entry["stride"])
