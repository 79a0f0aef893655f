"""One rank's share of one run."""

from __future__ import annotations

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.storage import runfile

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.gatherer import Run
    from ezpz_nb.history.storage.curve import Axis


class Stream:
    """`run` is set where this rank writes the file. Any other rank keeps its own rows in a temporary one."""

    def __init__(self, key: str, name: str | None, rank: int, shared: bool, run: Run | None) -> None:
        self.key = key
        self.name = name
        self.rank = rank
        self.shared = shared
        self.run = run
        self.opened = time.monotonic()
        self.keeps_rows = True
        self.axes: dict[str, Axis] = {}
        self._lock = threading.Lock()
        self._rows: Any = None

    def keep(self, text: bytes) -> None:
        with self._lock:
            if self._rows is None:
                self._rows = tempfile.SpooledTemporaryFile(1 << 18)  # noqa: SIM115
                weakref.finalize(self, self._rows.close).atexit = False
            self._rows.seek(0, os.SEEK_END)
            self._rows.write(text)

    def rows(self) -> Iterator[runfile.ParsedRow]:
        if self.run is not None:
            return runfile.read_rows(self.run.path) if self.run.path else iter(())
        lines = (line.decode("ascii") for chunk in self._chunks() for line in chunk)
        return runfile.parse_rows(enumerate(lines, 1), "this rank's rows")

    def write_own_run(self, world_size: int) -> Path | None:
        """Write the kept rows as a run of their own."""
        if self._rows is None:
            return None
        name = f"{self.name}-rank{self.rank}" if self.name else f"rank{self.rank}"
        folder = runfile.new_run_folder(runfile.RUNS_FOLDER, name)
        path = runfile.create(folder / runfile.FILE_NAME, runfile.make_header(name, world_size, None))
        for chunk in self._chunks():
            runfile.append(path, b"".join(chunk))
        return path

    def _chunks(self) -> Iterator[list[bytes]]:
        offset = 0
        while self._rows is not None:
            with self._lock:
                self._rows.seek(offset)
                chunk = self._rows.readlines(1 << 20)
                offset = self._rows.tell()
            if not chunk:
                return
            yield chunk
