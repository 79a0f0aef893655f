"""The bytes of tensors and pickles. Each blob is known by its hash, so equal ones are stored once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.snapshot.folders import data_file
from ezpz_nb.state.tensors import as_byte_tensor, memory_of, new_storage

_CHUNK = 16 << 20  # a device's bytes pass through the host in pieces of this size
_PIECE = 1 << 20  # a larger blob has a hash for each piece of this size, so that a part can be read alone
_DIGITS = 16  # of the hash of a piece
# The file's name, the offset, the size, and the hash to expect. From version 3, the hashes of the pieces
# follow, if it has several. Before version 4, the rank that wrote the file stands for its name.
Place = Sequence[Any]


class Hashes(NamedTuple):
    whole: str
    pieces: str  # end to end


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


class _Hasher:
    def __init__(self, by_piece: bool) -> None:
        self._by_piece = by_piece
        self._whole = xxhash.xxh3_128()
        self._pieces: list[str] = []

    def add(self, chunk: memoryview) -> None:
        if not self._by_piece:
            self._whole.update(chunk)
            return
        for start in range(0, len(chunk), _PIECE):
            self._pieces.append(xxhash.xxh3_64_hexdigest(chunk[start : start + _PIECE]))
            self._whole.update(self._pieces[-1].encode())

    def result(self) -> Hashes:
        return Hashes(self._whole.hexdigest(), "".join(self._pieces))


def hash_of(blob: Any, on_chunk: Callable[[memoryview], object]) -> Hashes:
    hasher = _Hasher(by_piece=size_of(blob) > _PIECE)
    for chunk in _chunks(blob):
        hasher.add(chunk)
        on_chunk(chunk)
    return hasher.result()


class Reader:
    def __init__(self, folder: Path, progress: Callable[[int], object] = lambda size: None) -> None:
        self._folder, self._progress = folder, progress

    def data(self, place: Place) -> bytearray:
        data = bytearray(place[2])
        self._fill(place, memoryview(data))
        return data

    def storage(self, place: Place, device: torch.device, pinned: bool = False) -> Any:
        storage = new_storage(place[2], device, pinned)
        self._fill(place, memory_of(storage) if device.type == "cpu" else as_byte_tensor(storage))
        return storage

    def part(self, place: Place, start: int, end: int) -> tuple[Any, int]:
        """Return a storage on the CPU that has at least these bytes of a blob, and where it begins."""
        if pieces := _pieces_of(place):
            first, last = start // _PIECE, (end - 1) // _PIECE
            start, end = first * _PIECE, min((last + 1) * _PIECE, place[2])
            expected = pieces[first * _DIGITS : (last + 1) * _DIGITS]
            place = (place[0], place[1] + start, end - start, "", expected)
        return self.storage(place, torch.device("cpu")), start if pieces else 0

    def _fill(self, place: Place, target: memoryview | torch.Tensor) -> None:
        name, offset, size, whole, *_ = place
        path = self._folder / (Path(name).name if isinstance(name, str) else data_file(name))
        pieces = _pieces_of(place)
        hasher = _Hasher(by_piece=bool(pieces))
        with open(path, "rb") as file:
            file.seek(offset)
            for start in range(0, size, _CHUNK):
                piece = target[start : start + _CHUNK]
                chunk = piece if isinstance(piece, memoryview) else memoryview(bytearray(len(piece)))
                file.readinto(chunk)
                hasher.add(chunk)
                if isinstance(piece, torch.Tensor):
                    piece.copy_(torch.frombuffer(chunk, dtype=torch.uint8))
                self._progress(len(chunk))
        found = hasher.result()
        is_intact = found.pieces == pieces if pieces else found.whole == whole
        if not is_intact:
            raise Damaged(f"{path} is damaged: copy the snapshot again, or choose an earlier one.")


def _pieces_of(place: Place) -> str:
    return place[4] if len(place) > 4 else ""


class Damaged(EzpzError):
    """A file does not hold what was written to it."""
