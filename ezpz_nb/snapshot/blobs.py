"""The bytes of tensors and pickles. Each blob is known by its hash, so equal ones are stored once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.snapshot.folders import data_file
from ezpz_nb.transfer.tensors import view_of

_CHUNK = 16 << 20  # a device's bytes pass through the host in pieces of this size
Place = Sequence[Any]  # the rank whose file has it, the offset, the size, and the hash to expect


def _as_bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def size_of(blob: Any) -> int:
    """A blob is a storage or a memoryview."""
    return blob.nbytes if isinstance(blob, memoryview) else blob.nbytes()


def _chunks(blob: Any) -> Iterator[memoryview]:
    whole = blob if isinstance(blob, memoryview) else view_of(blob) if blob.device.type == "cpu" else None
    for start in range(0, size_of(blob), _CHUNK):
        if whole is None:
            yield view_of(_as_bytes(blob)[start : start + _CHUNK].cpu().untyped_storage())
        else:
            yield whole[start : start + _CHUNK]


def hash_of(blob: Any, passing: Callable[[memoryview], object] = len) -> str:
    """`passing` is given each piece."""
    summary = xxhash.xxh3_128()
    for chunk in _chunks(blob):
        summary.update(chunk)
        passing(chunk)
    return summary.hexdigest()


class Reader:
    def __init__(self, folder: Path, progress: Callable[[int], object] = int) -> None:
        self._folder, self._progress = folder, progress

    def data(self, place: Place) -> bytearray:
        data = bytearray(place[2])
        self._fill(place, memoryview(data))
        return data

    def storage(self, place: Place, device: torch.device) -> Any:
        storage = torch.empty(place[2], dtype=torch.uint8, device=device).untyped_storage()
        self._fill(place, view_of(storage) if device.type == "cpu" else _as_bytes(storage))
        return storage

    def _fill(self, place: Place, target: memoryview | torch.Tensor) -> None:
        rank, offset, size, expected = place
        path, summary = self._folder / data_file(int(rank)), xxhash.xxh3_128()
        with open(path, "rb") as file:
            file.seek(offset)
            for start in range(0, size, _CHUNK):
                piece = target[start : start + _CHUNK]
                chunk = piece if isinstance(piece, memoryview) else memoryview(bytearray(len(piece)))
                file.readinto(chunk)
                summary.update(chunk)
                if isinstance(piece, torch.Tensor):
                    piece.copy_(torch.frombuffer(chunk, dtype=torch.uint8))
                self._progress(len(chunk))
        if summary.hexdigest() != expected:
            raise Damaged(f"{path} is damaged: copy the snapshot again, or choose an earlier one.")


class Damaged(EzpzError):
    """A file does not hold what was written to it."""
