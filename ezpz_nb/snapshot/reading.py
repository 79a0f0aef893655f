"""Reads a snapshot's tensors in any process. It runs no pickle, so any version of torch or Python can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import check_rank
from ezpz_nb.snapshot import folders, paths, plain
from ezpz_nb.snapshot.named import SavedTensors
from ezpz_nb.system.shell import this_notebook


def read_snapshot(path: folders.Where | None = None, rank: int = 0) -> Mapping[str, Any]:
    """Return a rank's tensors in a snapshot, by names such as `model.fc.weight`.

    Without a path it takes this notebook's latest, or else the folder's. Each tensor is read when it is asked
    for, onto the CPU, and whole if it was sharded. Plain values are there too, as in `result["step"]`. A
    loop over the result gives only the tensors, and `result.plain` is a dict of the other values.
    """
    snapshot = _latest() if path is None else folders.find(path)
    check_rank(rank, snapshot.ranks)
    if str(rank) in snapshot.stand_ins:
        raise UsageError(f"Rank {rank} was dead when {snapshot.path} was saved: choose another rank.")
    saved = SavedTensors(snapshot)
    folders.being_read[saved] = snapshot.path
    return _Contents(saved, rank)


def _latest() -> folders.Snapshot:
    if not (found := folders.listed()):
        raise UsageError(f"There is no snapshot in {folders.DEFAULT_PARENT.absolute()}: give a path.")
    return folders.latest_of(this_notebook(), found) or found[-1]


class _Contents(Mapping[str, Any]):
    def __init__(self, saved: SavedTensors, rank: int) -> None:
        self._saved, self._rank = saved, rank
        index = saved.index(rank)
        self._names = dict.fromkeys(name for name, each in index["tensors"].items() if "unlisted" not in each)
        trained = {paths.dotted(paths.from_json(path)): each for path, each, _ in index.get("trained", ())}
        self._values = {**index.get("plain", {}), **trained}

    @property
    def plain(self) -> dict[str, Any]:
        """The values that hold no tensor."""
        return {name: self[name] for name, each in self._values.items() if not plain.tensors_in(each)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names or name in self._values  # Mapping's own would read the tensor

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {', '.join(dict.fromkeys(name.partition('.')[0] for name in self))}>"

    def __getitem__(self, name: str) -> Any:
        return self._read(name) if name in self._names else plain.decode(self._values[name], self._read)

    def _read(self, name: str) -> torch.Tensor:
        return self._saved.read(name, self._rank)
