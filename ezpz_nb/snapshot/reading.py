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
from ezpz_nb.snapshot.objects import view
from ezpz_nb.system.shell import this_notebook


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
        self._reader, self._rank, self._absent = Reader(snapshot.folder), rank, snapshot.stand_ins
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
        whole = torch.zeros(entry["whole"], dtype=getattr(torch, entry["dtype"]))
        target, filled = whole.view(-1) if entry.get("flat") else whole, {}
        for rank in entry["team"]:
            if str(rank) not in self._absent and (shard := self._index(rank)["tensors"].get(name)):
                region = tuple(slice(start, start + size) for start, size in zip(shard["at"], shard["shape"]))
                if (piece := self._piece(rank, shard)).numel():
                    target[region] = piece
                    filled[tuple(shard["at"])] = piece.numel()  # replicas of a shard count once
        if sum(filled.values()) < whole.numel():
            raise UsageError(f"Some shards of {name} are not in this snapshot: read an earlier one.")
        return whole

    def _piece(self, rank: int, entry: dict[str, Any]) -> torch.Tensor:
        index = self._index(rank)
        place = index["places"][index["storages"][str(entry["storage"])][0]]
        storage = self._reader.storage(place, torch.device("cpu"))
        if not storage.nbytes() and all(entry["shape"]):
            raise UsageError("This tensor's memory had been freed: read the model that it belongs to.")
        return view(storage, getattr(torch, entry["dtype"]), entry["offset"], entry["shape"], entry["stride"])
