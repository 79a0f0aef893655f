"""Reads any part of a snapshot's named tensors, however the ranks that saved it had shared them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.blobs import Reader
from ezpz_nb.state.shards import assemble
from ezpz_nb.state.tensors import view
from ezpz_nb.views import regions
from ezpz_nb.views.regions import Block

Entry = dict[str, Any]  # what an index says of a tensor


def shape_of(entry: Entry) -> tuple[int, ...]:
    return tuple(entry["whole" if "whole" in entry else "shape"])


class SavedTensors:
    def __init__(
        self, snapshot: folders.Snapshot, progress: Callable[[int], object] = lambda size: None
    ) -> None:
        self.reader = Reader(snapshot.folder, progress)
        self.ranks = [rank for rank in range(snapshot.ranks) if str(rank) not in snapshot.stand_ins]
        self._folder = snapshot.folder
        self._indexes: dict[int, dict[str, Any]] = {}

    def index(self, rank: int) -> dict[str, Any]:
        """Return a rank's index, in which each tensor is listed under all of its names."""
        if rank not in self._indexes:
            index = self._indexes[rank] = folders.read_json(self._folder / folders.index_file(rank))
            tensors, listed = index["tensors"], list(index["tensors"].items())
            for alias, name in index.get("aliases", {}).items():
                for each, entry in listed:
                    if each == name or each.startswith(f"{name}."):
                        tensors.setdefault(alias + each.removeprefix(name), entry)
        return self._indexes[rank]

    def nearest_first(self, rank: int, among: Iterable[int] | None = None) -> list[int]:
        """Neighbours hold neighbouring shards, so in this order few indexes have to be opened."""
        ranks = self.ranks if among is None else set(among).intersection(self.ranks)
        return sorted(ranks, key=lambda other: (abs(other - rank), other))

    def read(self, name: str, rank: int, block: Block | None = None, flat: bool = False) -> torch.Tensor:
        """Return a block of a rank's tensor, or all of it. With `flat`, it is one of the flattened tensor."""
        entry = self.index(rank)["tensors"][name]
        shape = shape_of(entry)
        wanted = _all_of(shape) if block is None else block
        if not regions.volume(wanted):
            return torch.empty(
                [end - start for start, end in wanted], dtype=getattr(torch, entry["dtype"]), device="cpu"
            )
        if flat == ("flat" in entry):
            return self._gather(name, rank, wanted)
        if not shape:
            return self._gather(name, rank, () if flat else ((0, 1),)).reshape([1] if flat else [])
        # Between flat slices and blocks, the way is through whole rows.
        row, (start, end) = math.prod(shape[1:]), wanted[0]
        if flat:
            first, last = start // row, math.ceil(end / row)
            rows = self._gather(name, rank, ((first, last), *_all_of(shape[1:])))
            return rows.flatten()[start - first * row : end - first * row]
        rows = self._gather(name, rank, ((start * row, end * row),)).view(end - start, *shape[1:])
        return rows[(slice(None), *(slice(*each) for each in wanted[1:]))]

    def _gather(self, name: str, rank: int, wanted: Block) -> torch.Tensor:
        entry = self.index(rank)["tensors"][name]
        if "whole" not in entry:
            return self._piece(rank, entry, wanted)
        pieces: dict[Block, tuple[int, Entry, Block]] = {}  # by their places in the result
        missing = regions.volume(wanted)
        for holder in self.nearest_first(rank, entry["team"]):
            if shard := self.index(holder)["tensors"].get(name):
                held = regions.block({"start": shard["at"], "size": shard["shape"], "flat": "flat" in shard})
                common = tuple((max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in zip(held, wanted))
                if regions.volume(common) and _within(common, wanted) not in pieces:
                    pieces[_within(common, wanted)] = (holder, shard, _within(common, held))
                    missing -= regions.volume(common)
            if not missing:
                break
        if missing:
            raise UsageError(f"Some shards of {name} are not in this snapshot: read an earlier one.")
        result = assemble([end - start for start, end in wanted], entry["dtype"], False, pieces)
        for place, piece in pieces.items():
            result.put(place, self._piece(*piece))
        return result.tensor

    def _piece(self, rank: int, entry: Entry, block: Block) -> torch.Tensor:
        index = self.index(rank)
        blob, _ = index["storages"][str(entry["storage"])]
        place, dtype, strides = index["places"][blob], getattr(torch, entry["dtype"]), entry["stride"]
        if not place[2]:
            raise UsageError("This tensor's memory had been freed: read the model that it belongs to.")
        first = entry["offset"] + sum(start * stride for (start, _), stride in zip(block, strides))
        last = entry["offset"] + sum((end - 1) * stride for (_, end), stride in zip(block, strides))
        storage, begin = self.reader.part(place, first * dtype.itemsize, (last + 1) * dtype.itemsize)
        shape = [end - start for start, end in block]
        piece = view(storage, dtype, first - begin // dtype.itemsize, shape, strides)
        # A small view would keep all that was read around it in memory.
        return piece.clone() if 2 * piece.numel() * dtype.itemsize < storage.nbytes() else piece


def _all_of(shape: Sequence[int]) -> Block:
    return tuple((0, size) for size in shape)


def _within(block: Block, outer: Block) -> Block:
    return tuple((start - origin, end - origin) for (start, end), (origin, _) in zip(block, outer))
