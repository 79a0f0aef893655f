"""A run that is being written: its file, its curves and its sinks."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.notices import warn, warn_once
from ezpz_nb.history.storage import repeats, runfile
from ezpz_nb.history.storage.run_curves import RunCurves
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Batch
    from ezpz_nb.history.sinks.tracker import Tracker

_UNWRITTEN_LIMIT = 64 << 20
_EARLY_BYTES_LIMIT = 1 << 20
_EARLY_BATCHES_LIMIT = 256


def _runs_folder() -> Path:
    try:
        return runfile.RUNS_FOLDER.absolute()
    except OSError:  # the working directory is gone; `create_file` then uses a temporary folder
        return runfile.RUNS_FOLDER


@dataclass(frozen=True)
class RunOptions:
    """Rank 0's options. Another rank can give only a config, so that no path ever comes from the store."""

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


class LiveRun(RunCurves):
    """A run on the rank that writes its file. Each batch goes to the file, the curves and the sinks."""

    def __init__(self, name: str | None, world_size: int, options: RunOptions) -> None:
        super().__init__(name)
        self.world_size = world_size
        self._set_options(options)
        self.tracker: Tracker | None = None
        self.early_batches: list[Batch] = []  # from other ranks, while the sinks are still starting
        self.flag_seen_at: dict[str, float] = {}  # by metric, when a value that is not finite first came
        self.warned_of: set[str] = set()  # the metrics for which that has been reported
        self.unwritten = bytearray()
        self.started: float | None = None  # from the header: tells this run's file from a later one's
        self.claimed = False  # whether this rank has a History for it; other ranks' rows may come first
        self._segments = runfile.Segments()
        self._may_end_mid_row = False
        self._has_dropped_rows = False
        self._folder: Path | None = None  # chosen once, however often writing in it fails

    def _set_options(self, options: RunOptions) -> None:
        self.options = options
        self.first_keys = options.keys

    def add(self, batch: Batch) -> None:
        if not self.claimed and self.options.config is None:
            self.options = replace(self.options, config=batch.config)
        if len(self.unwritten) < _UNWRITTEN_LIMIT:
            self.unwritten += batch.text
        else:
            self._has_dropped_rows = True
        if cluster := runfile.resumed_in(batch.text):
            self._segments.enter(batch.rank, cluster)
        segment = self._segments.of(batch.rank)
        for key, series in batch.series.items():
            self.extend(key, batch.rank, series, batch.times[key], segment)
        if self.tracker is not None:
            self.tracker.add(batch.rank, batch.series)
        elif batch.rank == 0:
            self.early_batches.clear()  # rank 0 logs only once its sinks are open, so there will be none
        elif self._has_room_for_early_batch():
            self.early_batches.append(batch)

    def _has_room_for_early_batch(self) -> bool:
        size = sum(len(batch.text) for batch in self.early_batches)
        return size < _EARLY_BYTES_LIMIT and len(self.early_batches) < _EARLY_BATCHES_LIMIT

    def create_file(self) -> Path:
        path = self.options.path
        if path is None:
            self._folder = self._folder or self._new_folder()
            path = self._folder / runfile.FILE_NAME
        if not self.name:
            self.name = path.parent.name if path.name == runfile.FILE_NAME else path.stem
        header = runfile.make_header(self.name, self.world_size, self.options.config)
        self.path = runfile.create(path, header, self.options.overwrite)
        self._folder = None
        self.started = header["started"]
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
        """Take rank 0's options. If other ranks' rows came first, move them to a file with those options."""
        early_file = self.path
        self._set_options(options)
        self.claimed = True
        if early_file is None:
            if options.path is not None:
                self.create_file()
        elif options.path is not None or options.config is not None:
            rows = runfile.read_body(early_file)
            if self.name == early_file.parent.name:  # the default name, which the new file decides again
                self.name = None
            runfile.append(self.create_file(), rows)
            early_file.unlink()
            early_file.parent.rmdir()

    def delete(self) -> None:
        """Remove the run's rows, its file, and its folder unless that holds something else."""
        path, self.path = self.path, None
        self.unwritten.clear()
        if path is not None:
            with contextlib.suppress(OSError):
                path.unlink()
                path.parent.rmdir()

    def save(self) -> SavedRun:
        # If the run ever needs a new file at that path, the file that is there belongs to another run.
        options = replace(self.options, overwrite=False)
        return SavedRun(self.name, self.world_size, options, self.path, self.started)

    def resume(self, saved: SavedRun) -> None:
        """Go on in the saved run's file, and leave it as it is until there are rows to add."""
        if not self.claimed:
            self._move_to_saved_file(saved)
        if self.path is not None:
            try:
                header = runfile.read_header(self.path)
            except UsageError:
                header = {}
            is_same_run = "started" in header and header["started"] == self.started
            if is_same_run:
                self.name = header["name"]
            else:
                warn(f"The run in {self.path} is gone or replaced, so it goes on without its earlier rows.")
                self.options = replace(saved.options, path=self.path)
                self.path = None
                self.claimed = False
        if not self.claimed:
            self.claimed = True
            self._rebuild_curves()

    def _move_to_saved_file(self, saved: SavedRun) -> None:
        early_file = self.path
        if early_file is not None:  # other ranks' rows came first, and started a file of their own
            self.unwritten[:0] = runfile.read_body(early_file)
            early_file.unlink()
            with contextlib.suppress(OSError):
                early_file.parent.rmdir()
        self._set_options(saved.options)
        self.name = saved.name
        self.path = saved.path
        self.started = saved.started
        self._may_end_mid_row = True

    def remove_rows(self, by_rank: Mapping[int, repeats.Repeated]) -> None:
        self.write()
        try:
            if self.path is not None and repeats.remove_from_file(self.path, by_rank):
                self._rebuild_curves()
        except OSError as error:
            warn(f"The steps that are taken again will be in {self.path} twice: {error.strerror}.")

    def _rebuild_curves(self) -> None:
        from ezpz_nb.history.storage.table import Table

        self._segments = runfile.Segments()
        self.curves = {}
        try:
            earlier = Table.from_rows(self.rows(), segments=self._segments).to_run("")
        except UsageError as error:
            warn(f"The chart will lack the run's earlier rows. {error}")
        else:
            self.curves = earlier.curves
            self.segment_shifts = earlier.segment_shifts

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
            elif self._may_end_mid_row:
                runfile.close_unfinished_row(self.path)
            self._may_end_mid_row = False
            runfile.append(self.path, bytes(self.unwritten))
        except OSError as error:
            self.problem = (
                f"Cannot write the run's file ({error.strerror}). Up to 64 MB of rows wait in memory "
                "until there is room."
            )
        else:
            if self._has_dropped_rows:
                self.problem = "Rows beyond 64 MB were lost while the run's file could not be written."
            else:
                self.problem = ""
            self.unwritten.clear()
        if self.problem:
            warn_once(self.problem, (self.id, self.problem))

    def ranks_are_in_step(self) -> bool:
        """Whether, for each metric, every rank that logs it has come as far as the lowest such rank."""
        for curve in self.curves.values():
            lowest_rank_x, _ = curve.latest[curve.rank]
            if any(x < lowest_rank_x for x, _ in curve.latest.values()):
                return False
        return True
