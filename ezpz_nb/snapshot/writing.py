"""Writes one rank's files of a snapshot, from the variables themselves or from a copy of their bytes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch

from ezpz_nb.dist import placement
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.replies import Written
from ezpz_nb.protocol.requests import BlobPlace
from ezpz_nb.snapshot import blobs, folders
from ezpz_nb.state.folders import flush
from ezpz_nb.state.tensors import as_byte_tensor
from ezpz_nb.system.files import create_private


class Writing:
    def __init__(
        self,
        index: Mapping[str, Any],
        held: Mapping[str, tuple[Any, str]],
        places: Mapping[str, BlobPlace],
        progress: Callable[[int], object],
    ) -> None:
        """`held` has each of this rank's blobs, with the hashes of its pieces."""
        self.is_copied = False
        self._index = index
        self._progress = progress
        self._rank = placement.current().rank
        self._places: dict[str, list[Any]] = {
            key: [file, offset, blobs.size_of(held[key][0]), key, held[key][1]]
            for key, (file, offset, _, _) in places.items()
        }
        self._own = {key: held[key][0] for key, (_, _, writer, _) in places.items() if writer == self._rank}
        self._shared = {key for key, (_, _, _, holders) in places.items() if holders > 1}

    def copy_to_host(self) -> None:
        """After this, the variables may change."""
        # NumPy asks for huge pages, which are several times quicker to fill for the first time.
        memory = numpy.empty(sum(map(blobs.size_of, self._own.values())), numpy.uint8)
        start = 0
        for key, blob in self._own.items():
            copy = memory[start : start + blobs.size_of(blob)]
            if isinstance(blob, memoryview):
                copy.data[:] = blob
            elif len(copy):
                torch.from_numpy(copy).copy_(as_byte_tensor(blob))
            self._own[key] = copy.data
            start += len(copy)
            self._progress(0)
        self.is_copied = True

    def write(self, folder: Path) -> Written:
        if not folder.is_dir():
            raise EzpzError(
                f"{folder.parent} is not on a file system that this host shares: give a path that is."
            )
        in_order = sorted(self._own, key=self._places.__getitem__)
        names = []
        try:
            for name, keys in itertools.groupby(in_order, lambda key: self._places[key][0]):
                names.append(name)
                with create_private(folder / name) as file:
                    for key in keys:
                        self._write_blob(key, file)
            names.append(folders.index_file(self._rank))
            with create_private(folder / names[-1]) as file:
                file.write(json.dumps({**self._index, "places": self._places}).encode())
            for name in names:
                flush(folder / name)
        except OSError as error:
            raise EzpzError(
                f"cannot write to {folder.parent}: {error.strerror}. Give another path."
            ) from None
        return {
            "sizes": {name: (folder / name).stat().st_size for name in names},
            "changed": [key for key in in_order if self._places[key][3] != key],
        }

    def _write_blob(self, key: str, file: Any) -> None:
        written = blobs.hash_of(self._own.pop(key), lambda chunk: self._progress(file.write(chunk)))
        if written.whole != key and key in self._shared:  # others expect the earlier bytes
            raise EzpzError("a tensor changed while it was written: end what changes it, and save again.")
        self._places[key][3:] = written
