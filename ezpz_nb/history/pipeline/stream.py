"""One rank's share of one run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.storage import repeats, runfile
from ezpz_nb.history.storage.spill import Spill

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Axes
    from ezpz_nb.history.pipeline.live_run import LiveRun


class Stream:
    """`run` is set where this rank writes the file. Any other rank stores its rows in a `Spill`."""

    def __init__(self, key: str, name: str | None, rank: int, shared: bool, run: LiveRun | None) -> None:
        self.key = key
        self.name = name
        self.rank = rank
        self.shared = shared
        self.run = run
        self.opened = time.monotonic()
        self.stores_rows = True
        self.config: Any = None
        self.resuming = False  # true from a snapshot's restore until the first row is packed
        self.is_rewound = False  # true from when rows are taken out until the next row is packed
        self.own_sinks: list[Any] = []  # the snapshot's sinks, which replace the run's at that first row
        self.axes: Axes | None = None  # made with the first batch, which is when NumPy loads
        self._rows = Spill(1 << 18)

    def store_rows(self, text: bytes) -> None:
        self._rows.append(text)

    def remove_stored_rows(self, repeated: repeats.Repeated) -> None:
        kept, _ = repeats.split(self.stored_rows().splitlines(keepends=True), {self.rank: repeated})
        self._rows.clear()
        self._rows.append(b"".join(kept))

    def stored_rows(self) -> bytes:
        return b"".join(line for chunk in self._chunks() for line in chunk)

    def rows(self) -> Iterator[runfile.ParsedRow]:
        if self.run is not None:
            return self.run.rows()
        lines = (line.decode("ascii") for chunk in self._chunks() for line in chunk)
        return runfile.parse_rows(enumerate(lines, 1), "this rank's rows")

    def write_own_run(self, world_size: int) -> Path | None:
        """Write the stored rows as a run of their own."""
        if not self._rows.read(0, 1):
            return None
        name = f"{self.name}-rank{self.rank}" if self.name else f"rank{self.rank}"
        folder = runfile.new_run_folder(runfile.RUNS_FOLDER, name)
        path = runfile.create(folder / runfile.FILE_NAME, runfile.make_header(name, world_size, self.config))
        for chunk in self._chunks():
            runfile.append(path, b"".join(chunk))
        return path

    def _chunks(self) -> Iterator[list[bytes]]:
        """The stored rows, as lists of whole lines of about 1 MB each."""
        offset = 0
        rest = b""
        while chunk := self._rows.read(offset, 1 << 20):
            offset += len(chunk)
            lines, newline, rest = (rest + chunk).rpartition(b"\n")
            yield (lines + newline).splitlines(keepends=True)
