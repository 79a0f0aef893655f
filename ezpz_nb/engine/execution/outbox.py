"""Collects a rank's output and events, in order, and sends them in batches.

Descriptors 1 and 2 are files that the keeper opened. Python, C code and subprocesses all append to them
directly, so the output stays in order and survives a crash. The outbox reads what is new. While the disk
is full, Python's text goes straight to the outbox.
"""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import io
import math
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from ezpz_nb.engine.execution import output_widget
from ezpz_nb.engine.execution.backlog import Backlog
from ezpz_nb.protocol.events import Event, Text, encode
from ezpz_nb.system.files import END_OF_CELL

_CHUNK_BYTES = 1 << 19
_TRUNCATE_ABOVE_BYTES = 1 << 23
_LINE_BUFFERED = 1
_NO_ROOM = (
    "ezpz_nb: Cannot write in $TMPDIR ({}), so the output of compiled code, subprocesses and workers "
    "may be missing. Make room there.\n"
)
_libc = ctypes.CDLL(None)
# Some releases of torch print this on every rank for every group, and so after every repair.
_GLOO_CONNECTED = re.compile(r"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. Expected number [\w :]+\n")


class _Spool:
    """Reads what is new in the file behind standard output or error."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.write_error: OSError | None = None  # from a write during this cell
        self._descriptor = os.dup(descriptor)
        self._offset = 0
        self._seen = b""  # the bytes just before the offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self) -> str:
        data = os.pread(self._descriptor, _CHUNK_BYTES, self._offset - len(self._seen))
        if not data.startswith(self._seen):  # truncated, as by `echo > /dev/stderr`
            self._offset, self._seen = 0, b""
            return self.read()
        new = data[len(self._seen) :]
        self._offset += len(new)
        self._seen = data[-32:]
        return self.decode(new)

    def decode(self, data: bytes) -> str:
        return _GLOO_CONNECTED.sub("", self._decoder.decode(data.replace(END_OF_CELL, b"")))

    def is_file_of(self, descriptor: int) -> bool:
        return os.path.sameopenfile(descriptor, self._descriptor)

    def unread(self) -> int:
        return os.fstat(self._descriptor).st_size - self._offset

    def end_cell(self) -> None:
        """Mark the cell's end, so that the keeper's report of a later death leaves this cell's text out."""
        try:
            os.write(self._descriptor, END_OF_CELL)
        except OSError as error:  # nothing else would show that a subprocess could not write either
            self.write_error = error
        needs_room = self.write_error or self._offset > _TRUNCATE_ABOVE_BYTES
        if needs_room and self.unread() <= len(END_OF_CELL):
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, 0)
                self._offset, self._seen = 0, b""


class _Buffer(io.FileIO):
    """sys.stdout.buffer or sys.stderr.buffer."""

    def __init__(self, descriptor: int, write: Callable[[int, bytes], None]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._write = write

    def write(self, data: Any) -> int:
        data = bytes(memoryview(data))
        self._write(self.fileno(), data)
        return len(data)


class _Stream(io.TextIOBase):
    """sys.stdout or sys.stderr."""

    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, descriptor: int, write: Callable[[int, bytes], None]) -> None:
        self._descriptor = descriptor
        self._write = write
        self.name = "<stdout>" if descriptor == 1 else "<stderr>"
        self.buffer = _Buffer(descriptor, write)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if not output_widget.take_text(self.name.strip("<>"), text):
            self._write(self._descriptor, text.encode(self.encoding, self.errors))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Do nothing, because later cells need the stream."""

    def reconfigure(self, **_: object) -> None:
        """Do nothing. Scripts call this for line buffering or UTF-8, which the stream has already."""


class Outbox:
    def __init__(self, rank: int, send: Callable[[bytes], None]) -> None:
        self.cell: int | None = None  # what is written between cells waits for the next one
        self.backlog = Backlog()
        self._rank = rank
        self._send = send
        self._spools = (_Spool("stdout", 1), _Spool("stderr", 2))
        self._pending: list[Event] = []
        self._lock = threading.RLock()
        self._last_descriptor = 1
        self._pid = os.getpid()

    def capture(self) -> str:
        """Take over the standard streams, and return what was written to them during start-up."""
        sys.stdout.flush()
        sys.stdout, sys.stderr = _Stream(1, self.write), _Stream(2, self.write)
        sys.__stdout__.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        c_stdout = ctypes.c_void_p.in_dll(_libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        _libc.fflush(None)
        _libc.setvbuf(c_stdout, None, _LINE_BUFFERED, 0)
        text = "".join(spool.read() for spool in self._spools)
        for spool in self._spools:
            spool.end_cell()
        return text

    def write(self, descriptor: int, data: bytes) -> None:
        self._drain_if_stream_changed(descriptor)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError as error:
            spool = self._spools[descriptor - 1]
            if not spool.is_file_of(descriptor):  # the user's own redirection failed
                raise
            if os.getpid() == self._pid:
                with self._lock:
                    spool.write_error = error
                    self._drain()
                    if self.cell is not None:
                        self._pending.append(Text(self.cell, spool.name, spool.decode(data)))

    def add(self, event: Event) -> None:
        """Queue an event behind all that has been written so far."""
        if os.getpid() != self._pid:  # a forked worker has no connection
            return
        with self._lock:
            self._drain()
            self._pending.append(event)

    def send(self, event: Event) -> None:
        with self._lock:
            self.add(event)
            self._flush()

    def send_ahead(self, *events: Event) -> None:
        """Send events that need not wait for the output."""
        self._send(encode(self._rank, events))

    def finish(self, event: Event) -> None:
        """Send the last event of a cell."""
        _libc.fflush(None)
        with self._lock:
            self._drain()
            for spool in self._spools:
                spool.end_cell()
            error = self._spools[0].write_error or self._spools[1].write_error
            if self.cell is not None and error:
                self.add(Text(self.cell, "stderr", _NO_ROOM.format(error.strerror)))
            self.send(event)
            self.cell = None
            for spool in self._spools:
                spool.write_error = None

    def note_shown(self, cell: int, count: int | None) -> None:
        with self._lock:
            self.backlog.note_shown(cell, count)

    def repeat(self, more: Callable[[], list[Event]]) -> None:
        """Send the backlog again, and then `more`, with nothing new in between."""
        with self._lock:
            self.send_ahead(*self.backlog.repeat(), *more())

    def pump(self) -> None:
        """Send what is waiting, but at most one chunk of each stream, so that the kernel is not flooded."""
        with self._lock:
            for spool in self._spools:
                self._read(spool)
            self._flush()

    def _drain_if_stream_changed(self, descriptor: int) -> None:
        """Read what is in both files before a write to the other one, so that their order is preserved."""
        if descriptor != self._last_descriptor and os.getpid() == self._pid:
            with self._lock:
                self._drain()
                self._last_descriptor = descriptor

    def _drain(self) -> None:
        if self.cell is None:
            return
        for spool in self._spools:
            # Read only what is there now, because a subprocess may go on writing for ever. Each read brings
            # at least half a chunk. The count of unread bytes is negative after a truncation.
            reads = math.ceil(abs(spool.unread()) / (_CHUNK_BYTES // 2))
            for index in range(reads):
                if index > 0:
                    self._flush()
                self._read(spool)

    def _read(self, spool: _Spool) -> None:
        if self.cell is not None and (text := spool.read()):
            self._pending.append(Text(self.cell, spool.name, text))

    def _flush(self) -> None:
        if self._pending:
            events, self._pending = self._pending, []
            self.backlog.add(events)
            self._send(encode(self._rank, events))
