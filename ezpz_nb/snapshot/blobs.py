"""The bytes of tensors and pickles. Each blob is known by its hash, so equal ones are stored once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.snapshot.folders import data_file
from ezpz_nb.state.tensors import as_byte_tensor, memory_of, new_storage

_CHUNK = 16 << 20  # a device's bytes pass through the host in pieces of this size
Place = Sequence[Any]  # the rank whose file has it, the offset, the size, and the hash to expect


def size_of(blob: Any) -> int:
    """A blob is a storage or a memoryview."""
    return blob.nbytes if isinstance(blob, memoryview) else blob.nbytes()


def _chunks(blob: Any) -> Iterator[memoryview]:
    if not isinstance(blob, memoryview) and blob.device.type == "cpu":
        blob = memory_of(blob)
    for start in range(0, size_of(blob), _CHUNK):
        if isinstance(blob, memoryview):
            yield blob[start : start + _CHUNK]
        else:
            yield memory_of(as_byte_tensor(blob)[start : start + _CHUNK].cpu().untyped_storage())


def hash_of(blob: Any, on_chunk: Callable[[memoryview], object]) -> str:
    summary = xxhash.xxh3_128()
    for chunk in _chunks(blob):
        summary.update(chunk)
        on_chunk(chunk)
    return summary.hexdigest()


class Reader:
    def __init__(self, folder: Path, progress: Callable[[int], object] = lambda size: None) -> None:
        self._folder, self._progress = folder, progress

    def data(self, place: Place) -> bytearray:
        _, _, size, _ = place
        data = bytearray(size)
        self._fill(place, memoryview(data))
        return data

    def storage(self, place: Place, device: torch.device, pinned: bool = False) -> Any:
        _, _, size, _ = place
        storage = new_storage(size, device, pinned)
        self._fill(place, memory_of(storage) if device.type == "cpu" else as_byte_tensor(storage))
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
