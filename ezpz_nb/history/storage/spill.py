"""Bytes that go to a temporary file when they are many, and stay in memory while its disk is full."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import weakref
from typing import IO


class Spill:
    """A thread-safe buffer. Its first `_on_disk` bytes are in the file, and the rest in memory."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._on_disk = 0
        self._rest = bytearray()

    def append(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._rest += data
            if len(self._rest) <= self._limit:
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close).atexit = False
            written = os.pwrite(self._file.fileno(), self._rest, self._on_disk)
            self._on_disk += written
            del self._rest[:written]

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            from_disk = max(0, min(size, self._on_disk - start))
            head = os.pread(self._file.fileno(), from_disk, start) if self._file else b""
            start_in_memory = max(0, start - self._on_disk)
            return head + self._rest[start_in_memory : start_in_memory + size - from_disk]

    def clear(self) -> None:
        with self._lock:
            if self._file:
                self._file.truncate(0)
            self._on_disk = 0
            self._rest = bytearray()
