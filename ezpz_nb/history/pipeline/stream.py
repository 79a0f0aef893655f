"""One rank's share of one run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.storage import runfile
from ezpz_nb.history.storage.spill import Spill

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Axes
    from ezpz_nb.history.pipeline.live_run import Run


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
        self.config: Any = None
        self.resuming = False  # it comes from a snapshot, and has packed no row yet
        self.own_sinks: list[Any] = []  # which then take over from the run's
        self.axes: Axes | None = None  # made with the first batch, which is when NumPy loads
        self._rows = Spill(1 << 18)

    def keep(self, text: bytes) -> None:
        self._rows.append(text)

    def kept(self) -> bytes:
        return b"".join(line for chunk in self._chunks() for line in chunk)

    def rows(self) -> Iterator[runfile.ParsedRow]:
        if self.run is not None:
            return self.run.rows()
        lines = (line.decode("ascii") for chunk in self._chunks() for line in chunk)
        return runfile.parse_rows(enumerate(lines, 1), "this rank's rows")

    def write_own_run(self, world_size: int) -> Path | None:
        """Write the kept rows as a run of their own."""
        if not self._rows.read(0, 1):
            return None
        name = f"{self.name}-rank{self.rank}" if self.name else f"rank{self.rank}"
        folder = runfile.new_run_folder(runfile.RUNS_FOLDER, name)
        path = runfile.create(folder / runfile.FILE_NAME, runfile.make_header(name, world_size, self.config))
        for chunk in self._chunks():
            runfile.append(path, b"".join(chunk))
        return path

    def _chunks(self) -> Iterator[list[bytes]]:
        offset, rest = 0, b""
        while chunk := self._rows.read(offset, 1 << 20):
            offset += len(chunk)
            lines, newline, rest = (rest + chunk).rpartition(b"\n")
            yield (lines + newline).splitlines(keepends=True)
