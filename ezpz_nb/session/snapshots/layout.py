"""Decides which rank writes each blob of a snapshot, into which file, and which blobs need no writing.

An automatic snapshot has several files for each rank. It takes over, as hard links, those files of the one
before it that are still mostly of use. So it is whole by itself, and what has not changed is stored once.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.requests import BlobPlace
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.files import write_private

_LIST_OF_BLOBS = "blobs.json"
_FILES_FOR_EACH_RANK = 16
_LEAST_FILE_BYTES = 4 << 20
Sizes = Mapping[str, int]  # of blobs, by their hashes


@dataclass
class Layout:
    places: dict[str, BlobPlace] = field(default_factory=dict)
    loads: Counter[int] = field(default_factory=Counter)  # the bytes that each rank writes
    linked: dict[str, int] = field(default_factory=dict)  # the sizes of the files that were taken over

    def write_list(self, folder: Path, changed: Container[str]) -> None:
        """Let the next snapshot find the blobs. If this fails, that one only takes longer."""
        listed = {key: place[:2] for key, place in self.places.items() if key not in changed}
        with contextlib.suppress(OSError):
            write_private(folder / _LIST_OF_BLOBS, listed)


def plan(held: Mapping[int, Sizes], folder: Path, in_parts: bool, base: Snapshot | None) -> Layout:
    """Give each blob that `base` lacks to the least busy of the ranks that hold it."""
    sizes = {key: size for own in held.values() for key, size in own.items()}
    layout = _link_unchanged(base, sizes, folder) if base else Layout()
    holders: dict[str, list[int]] = {}
    for rank, own in held.items():
        for key in own:
            if key not in layout.places:
                holders.setdefault(key, []).append(rank)
    shares: dict[int, list[str]] = {rank: [] for rank in held}
    for key in sorted(holders, key=lambda key: len(holders[key])):
        writer = min(holders[key], key=layout.loads.__getitem__)
        shares[writer].append(key)
        layout.loads[writer] += sizes[key]
    for rank, keys in shares.items():
        limit = max(_LEAST_FILE_BYTES, layout.loads[rank] / _FILES_FOR_EACH_RANK) if in_parts else math.inf
        number = offset = 0
        for key in keys:
            if offset and offset + sizes[key] > limit:
                number, offset = number + 1, 0
            file = f"rank-{rank}-{folder.name}-{number}.data" if in_parts else folders.data_file(rank)
            layout.places[key] = (file, offset, rank, len(holders[key]))
            offset += sizes[key]
    return layout


def _link_unchanged(base: Snapshot, sizes: Sizes, folder: Path) -> Layout:
    layout = Layout()
    try:
        stored = folders.read_json(base.folder / _LIST_OF_BLOBS)
    except UsageError:  # the user took that snapshot, or it has been removed
        return layout
    unchanged = {key: stored[key] for key in sizes if key in stored}
    useful = Counter[str]()
    for key, (file, _) in unchanged.items():
        useful[file] += sizes[key]
    for file, size in useful.items():
        if file in base.sizes and 2 * size >= base.sizes[file]:
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(base.folder / file, folder / file)
                layout.linked[file] = base.sizes[file]
    for key, (file, offset) in unchanged.items():
        if file in layout.linked:
            layout.places[key] = (file, offset, None, 0)
    return layout
