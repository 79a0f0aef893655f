"""A run that is being written: its file, its curves and its sinks."""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.notices import warn, warn_once
from ezpz_nb.history.storage import runfile
from ezpz_nb.history.storage.run_curves import RunCurves
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Batch
    from ezpz_nb.history.sinks.tracker import Tracker

_UNWRITTEN_LIMIT = 64 << 20


def _runs_folder() -> Path:
    try:
        return runfile.RUNS_FOLDER.absolute()
    except OSError:  # the working directory is gone, which `create_file` will find and get round
        return runfile.RUNS_FOLDER


@dataclass(frozen=True)
class RunOptions:
    """Rank 0's. Another rank can give only a config: where a file goes never comes from the store."""

    keys: tuple[str, ...] = ()
    path: Path | None = None
    overwrite: bool = False
    config: Any = None
    parent: Path = field(default_factory=_runs_folder)


@dataclass(frozen=True)
class SavedRun:
    """What another process needs to go on writing a run."""

    name: str | None
    world_size: int
    options: RunOptions
    path: Path | None
    started: float | None


class Run(RunCurves):
    """A live run on the rank that writes its file, which also feeds its curves and its sinks."""

    def __init__(self, name: str | None, world_size: int, options: RunOptions) -> None:
        super().__init__(name)
        self.world_size = world_size
        self.options, self.first_keys = options, options.keys
        self.tracker: Tracker | None = None
        self.early: list[Batch] = []  # for sinks that are still starting
        self.flagged: dict[str, float] = {}
        self.unwritten = bytearray()
        self.started: float | None = None  # from the header: tells this run's file from a later one's
        self.claimed = False  # by a History of this rank; until then only other ranks have spoken of it
        self._legs = runfile.Legs()
        self._may_be_torn = False
        self._dropped = False
        self._folder: Path | None = None  # chosen once, however often writing in it fails

    def add(self, batch: Batch) -> None:
        if not self.claimed and self.options.config is None:
            self.options = replace(self.options, config=batch.config)
        if len(self.unwritten) < _UNWRITTEN_LIMIT:
            self.unwritten += batch.text
        else:
            self._dropped = True
        if cluster := runfile.resumed_in(batch.text):
            self._legs.enter(batch.rank, cluster)
        for key, series in batch.series.items():
            self.extend(key, batch.rank, series, batch.times[key], self._legs.by_rank.get(batch.rank, 0))
        if self.tracker is not None:
            self.tracker.add(batch.rank, batch.series)
        elif batch.rank == 0:
            self.early.clear()  # rank 0 logs only once its sinks are open, so there will be none
        elif sum(len(early.text) for early in self.early) < 1 << 20 and len(self.early) < 256:
            self.early.append(batch)

    def create_file(self) -> Path:
        options, path = self.options, self.options.path
        if path is None:
            folder = self._folder or self._new_folder()
            self._folder, path = folder, folder / runfile.FILE_NAME
        self.name = self.name or (path.parent.name if path.name == runfile.FILE_NAME else path.stem)
        header = runfile.make_header(self.name, self.world_size, options.config)
        self.path = runfile.create(path, header, options.overwrite)
        self._folder, self.started = None, header["started"]
        if self.path != path:
            warn_once(
                f"{path} exists, so this run is in {self.path.name}. Pass jsonl_overwrite=True to replace it."
            )
        return self.path

    def _new_folder(self) -> Path:
        parent = self.options.parent
        try:
            return runfile.new_run_folder(parent, self.name)
        except OSError as error:
            folder = runfile.new_run_folder(Path(tempfile.mkdtemp(prefix="ezpz-nb-")), self.name)
            warn_once(f"Cannot write to {parent} ({error.strerror}), so this run is in {folder}.")
            return folder

    def adopt(self, options: RunOptions) -> None:
        """Take rank 0's options, and bring along the rows of ranks that got here first."""
        early, self.options, self.first_keys = self.path, options, options.keys
        self.claimed = True
        if early is None:
            if options.path is not None:
                self.create_file()
        elif options.path is not None or options.config is not None:
            rows = early.read_bytes().partition(b"\n")[2]
            self.name = None if self.name == early.parent.name else self.name
            runfile.append(self.create_file(), rows)
            early.unlink()
            early.parent.rmdir()

    def save(self) -> SavedRun:
        options = replace(self.options, overwrite=False)  # a file there is by then another run's
        return SavedRun(self.name, self.world_size, options, self.path, self.started)

    def resume(self, saved: SavedRun) -> None:
        """Go on in the saved run's file, and leave it as it is until there are rows to add."""
        from ezpz_nb.history.storage.table import Table

        if not self.claimed:
            if early := self.path:  # other ranks got here first
                self.unwritten[:0] = early.read_bytes().partition(b"\n")[2]
                early.unlink()
                with contextlib.suppress(OSError):
                    early.parent.rmdir()
            self.name, self.options, self.first_keys = saved.name, saved.options, saved.options.keys
            self.path, self.started, self._may_be_torn = saved.path, saved.started, True
        if self.path is not None:
            try:
                header = runfile.read_header(self.path)
            except UsageError:
                header = {}
            if header.get("started", math.nan) == self.started:
                self.name = header["name"]
            else:
                warn(f"The run in {self.path} is gone or replaced, so it goes on without its earlier rows.")
                self.options = replace(saved.options, path=self.path)
                self.path, self.claimed = None, False
        if not self.claimed:
            self.claimed, self._legs, self.curves = True, runfile.Legs(), {}
            try:
                earlier = Table.from_rows(self.rows(), legs=self._legs).to_run("")
                self.curves, self.leg_shifts = earlier.curves, earlier.leg_shifts
            except UsageError as error:
                warn(f"The chart will lack the run's earlier rows. {error}")

    def rows(self) -> Iterator[runfile.ParsedRow]:
        held = enumerate(self.unwritten.decode("ascii").splitlines(keepends=True), 1)
        written = runfile.read_rows(self.path) if self.path else ()
        return itertools.chain(written, runfile.parse_rows(held, "the rows in memory"))

    def write(self) -> None:
        if not self.unwritten:
            return
        try:
            if self.path is None or not self.path.exists():
                self.path = self.create_file()
            elif self._may_be_torn:
                runfile.close_torn_row(self.path)
            self._may_be_torn = False
            runfile.append(self.path, bytes(self.unwritten))
        except OSError as error:
            self.problem = (
                f"Cannot write the run's file ({error.strerror}). Up to 64 MB of rows wait in memory "
                "until there is room."
            )
        else:
            self.problem = (
                "Rows beyond 64 MB were lost while the run's file could not be written." * self._dropped
            )
            self.unwritten.clear()
        if self.problem:
            warn_once(self.problem, (self.id, self.problem))

    def is_level(self) -> bool:
        """Whether each rank has come as far as rank 0 with the metrics that they share."""
        return all(
            x >= curve.latest[curve.rank][0]
            for curve in self.curves.values()
            for x, _ in curve.latest.values()
        )
