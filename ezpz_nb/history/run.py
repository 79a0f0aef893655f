"""`History` and `log`: what a training loop calls."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import time
from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import placement
from ezpz_nb.dist.logs import get_logger
from ezpz_nb.dist.options import whole_number
from ezpz_nb.history import values
from ezpz_nb.history.partial import PartialValue
from ezpz_nb.history.pipeline.gatherer import AUTOMATIC_SITE
from ezpz_nb.history.pipeline.live_run import RunOptions
from ezpz_nb.history.pipeline.service import DEFAULT_SITE, PENDING_LIMIT, service
from ezpz_nb.history.pipeline.stream import Stream
from ezpz_nb.history.settings import to_plain
from ezpz_nb.history.sinks.tracker import Tracker, choose_sinks, open_sinks
from ezpz_nb.history.steps import Steps
from ezpz_nb.history.storage import runfile
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import absolute
from ezpz_nb.system.shell import current_shell

if TYPE_CHECKING:
    import pandas as pd

    from ezpz_nb.history.storage.picture import Picture
    from ezpz_nb.history.storage.table import Table

living: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()  # that can be logged to


class History:
    """One run's metrics. Make it on every rank, or on rank 0 alone; rank 0's options decide.

    `keys` puts metrics first in charts. The run's file is `jsonl_path`, else `metrics.jsonl` in
    `report_dir`, else in a new folder under `outputs/runs`. `backends` names sinks: "wandb",
    "tensorboard", "mlflow", or objects with `log(row, step)` and `finish()`. `name` labels the run.
    `outdir` is for W&B's and MLflow's local files, and is the default `report_dir`.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        *,
        report_dir: str | os.PathLike[str] | None = None,
        report_enabled: bool = True,
        jsonl_path: str | os.PathLike[str] | None = None,
        jsonl_overwrite: bool = False,
        distributed_history: bool | None = None,
        project_name: str | None = None,
        config: Any = None,
        backends: Any = None,
        name: str | None = None,
        outdir: str | os.PathLike[str] | None = None,
    ) -> None:
        outdir = None if outdir is None else absolute(outdir)
        self.keys = [keys] if isinstance(keys, str) else list(keys or ())
        self.config = to_plain(config)
        self.report_dir = outdir if report_dir is None else absolute(report_dir)
        self.report_enabled = report_enabled
        self._fused = bool(distributed_history)
        self._steps = Steps()
        self._loaded: Path | None = None
        shared = distributed_history is None or self._fused
        name = None if name is None else str(name)
        rank = placement.get_rank()
        path = _chosen_file(jsonl_path, self.report_dir, rank)
        chosen_sinks = choose_sinks(backends, project_name)
        options = RunOptions(tuple(self.keys), path, jsonl_overwrite, self.config)
        try:
            self._stream: Stream = service.open(_site(name), name, shared, options)
        except OSError as error:
            raise UsageError(
                f"Cannot write the run to {path}: {error.strerror}. Choose another place."
            ) from None
        living[id(self)] = self
        run = self._stream.run
        opened = []
        if run is not None and rank == 0:
            opened = open_sinks(
                chosen_sinks, project_name, self.config, name, outdir, lambda: run.path or run.create_file()
            )
        self.tracker = Tracker(opened, service.world_size if shared else 1)
        if run is not None and self.tracker.sinks:
            service.gatherer.attach(run, self.tracker)
            service.hook_exit()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> History:
        """Open a saved run, by its file or its folder, for reading."""
        self = cls.__new__(cls)
        self._loaded = runfile.locate(path)
        self.keys = []
        self.report_dir = None
        self.report_enabled = True
        self.config = runfile.read_header(self._loaded).get("config")
        self.tracker = Tracker([], 1)
        return self

    @property
    def path(self) -> Path | None:
        """The run's file. None on the ranks that do not write it, and until there is one."""
        if self._loaded is not None:
            return self._loaded
        service.flush()
        return self._stream.run.path if self._stream.run else None

    @property
    def name(self) -> str | None:
        path = self.path
        return runfile.read_header(path)["name"] if path else self._stream.name

    @property
    def history(self) -> dict[str, list[float]]:
        """This rank's values of each metric, in the order logged."""
        return self._table().values_of(0 if self._loaded else self._stream.rank)

    def update(
        self,
        metrics: Mapping[str, Any],
        step: int | None = None,
        *,
        precision: int | None = None,
        summarize: bool = True,
    ) -> str:
        """Record one step, and return a line such as `iter=10 loss=0.0512`.

        The step is `step`, else the metric "step" or "iter", else a count of the metric's values. A None
        is left out. `precision` is the line's decimal places; without `summarize`, the line is empty.
        """
        if self._loaded is not None:
            raise UsageError("A loaded run is read-only: make a new History to log more.")
        places = None if precision is None else whole_number(precision, "precision", 0)
        row = values.copy_metrics(metrics)
        shows_step = row.get("step") is not None
        step = self._record(row, step)
        row = {"step": step, **row} if shows_step else dict(row)  # a copy, as the packer now owns `row`
        if self._fused:  # even without `summarize`, because every rank must enter the all_reduce
            from ezpz_nb.history.fused import line_with_spreads

            line = line_with_spreads(row, places)
        elif not summarize:
            line = ""
        elif any(map(values.on_device, row.values())):
            line = values.DeferredLine.of(row, places)
        else:
            line = values.format_line(row, places=places)
        if service.step_hook is not None:
            service.step_hook(step)
        return line if summarize else ""

    def to_dataframe(self, per_rank: bool = False) -> pd.DataFrame:
        """One row a step, or a step and rank. Rank 0 has all ranks' values; another rank has its own."""
        return self._table().frame(per_rank)

    def get_dataset(self, warmup: float = 0) -> Any:
        """The run as an xarray Dataset over `draw`, without its first `warmup` steps, or that fraction."""
        try:
            import xarray
        except ImportError:
            raise UsageError("get_dataset needs xarray: pip install xarray. Or call to_dataframe.") from None
        frame = self._table().after_warmup(warmup).frame()
        names = {column: str(column).replace("/", "_") for column in frame}  # NetCDF forbids the slash
        if len(set(names.values())) == len(names):
            frame = frame.rename(columns=names)
        dimension = "draw"
        while dimension in frame:
            dimension += "_"
        return xarray.Dataset.from_dataframe(frame.rename_axis(dimension)).set_coords("step")

    def plot(
        self,
        val: Any = None,
        key: str | None = None,
        warmup: float = 0,
        *,
        outdir: str | os.PathLike[str] | None = None,
    ) -> Picture:
        """Draw the run, the metric that `val` or `key` names, or the numbers in `val` under the name `key`.

        With `outdir`, the charts also go to its folder `plots`.
        """
        from ezpz_nb.history.storage import picture

        if isinstance(val, str) and key is None:
            key = val
            val = None
        table = self._table() if val is None else picture.table_of(val, key or "value")
        return picture.draw(table, key, warmup, None if outdir is None else absolute(outdir))

    def finalize(
        self,
        outdir: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        dataset_fname: str | None = None,
        warmup: float = 0,
        save: bool = True,
        plot: bool = True,
        env_info: Any = None,
        *,
        verbose: bool = False,
        timings: Mapping[str, float] | None = None,
    ) -> pd.DataFrame:
        """Write the table, the plots and report.md on rank 0, close the sinks, and return the table.

        It enters no collective, so rank 0 may call it alone. `timings` are seconds by name, for the report.
        `verbose` logs the files that are written.
        """
        from ezpz_nb.history.storage.report import write_outputs

        whole = self._table()
        table = whole.after_warmup(warmup)
        frame = table.frame()
        if self._loaded is None and self._stream.rank != 0:
            return frame
        self.tracker.finish()
        folder = self._report_folder(outdir)
        if folder is None:
            return frame
        table_name = dataset_fname or "metrics"
        written = write_outputs(
            folder,
            table,
            frame,
            name=run_name or self.name or "run",
            table_name=table_name if save else None,
            plot=plot,
            report=self.report_enabled,
            sections={
                "Configuration": self.config,
                "Environment": to_plain(env_info),
                "Timings in seconds": to_plain(timings),
            },
            flags=whole.flags(),
            in_notebook=_in_notebook(),
        )
        if verbose:
            for file in written:
                get_logger("ezpz_nb.history").info("Wrote %s", file)
        return frame

    def __repr__(self) -> str:
        return f"History(name={self.name!r})"

    def _report_folder(self, outdir: str | os.PathLike[str] | None) -> Path | None:
        if outdir is not None:
            return Path(outdir).expanduser()
        if self.report_dir is not None:
            return self.report_dir
        path = self.path
        return path.parent if path else None

    def _record(self, row: dict[str, Any], step: Any, when: float | None = None) -> int:
        """Queue `row` for the packer, and return its step. This changes `row`, and is the hot path.

        A single append records the row, so a KeyboardInterrupt cannot leave half of it behind.
        """
        if "step" in row:
            step_in_row = row.pop("step")
            if step is None:
                step = step_in_row
        names = tuple(row)  # a missing value takes a step too, so that the ranks stay lined up
        missing: tuple[str, ...] = ()
        partial: tuple[PartialValue, ...] = ()
        for key, value in row.items():
            if type(value) is float:
                continue
            if value is None:
                missing += (key,)
                continue
            value = values.to_scalar(key, value)
            row[key] = value
            if type(value) is not float and type(value) is not int:  # `values.on_device`, without the call
                service.has_device_values = True
                if type(value) is PartialValue:
                    partial += (value,)
        if missing:
            for key in missing:
                del row[key]

        if step is None and ("iter" in row or "train/iter" in row):
            iteration = row["iter"] if "iter" in row else row["train/iter"]
            if type(iteration) is int:
                step = iteration
        if step is not None and (type(step) is not int or not 0 <= step <= values.LARGEST_STEP):
            step = values.to_step(step)  # converts it, or raises
        if names:
            step = self._steps.take(names, step)
        elif step is None:
            step = 0

        for value in partial:
            run_key = self._stream.key.rpartition(":")[0]  # without the part that may differ between ranks
            value.share(service.cell, run_key, step)
        if row:
            self._steps.rows += 1
            service.pending.append((self._stream, step, when or time(), row))
            if not service.packer_is_awake or len(service.pending) > PENDING_LIMIT:
                service.wake_packer()
        return step  # type: ignore[no-any-return]

    def _table(self) -> Table:
        from ezpz_nb.history.storage.table import Table

        if self._loaded is not None:
            return Table.from_rows(runfile.read_rows(self._loaded))
        service.settle(self._stream)
        run = self._stream.run
        # The lock stops unwritten rows from moving into the file while both are being read.
        has_unwritten_rows = run is not None and bool(run.unwritten)
        with service.gatherer.lock if has_unwritten_rows else contextlib.nullcontext():
            return Table.from_rows(self._stream.rows(), self.keys)


def _chosen_file(
    jsonl_path: str | os.PathLike[str] | None, report_dir: Path | None, rank: int
) -> Path | None:
    """The file that the user has chosen for this rank's run, if any."""
    if jsonl_path is not None:
        path = absolute(jsonl_path)
        if path.is_dir():
            raise UsageError(f"jsonl_path must name a file, and {path} is a folder. Pass it as report_dir.")
    elif report_dir is not None:
        path = report_dir / runfile.FILE_NAME
    else:
        return None
    if rank == 0:
        return path
    return path.with_name(f"{path.stem}-rank{rank}{path.suffix}")


def _in_notebook() -> bool:
    return service.publish is not None or hasattr(current_shell(), "kernel")


def _site(name: str | None) -> str:
    """What tells this History from others on every rank: its name, or else the line that makes it."""
    frame: Any = sys._getframe(2)  # the caller of History()
    if frame.f_globals.get("__name__") == "ezpz_nb.history.automatic":
        return AUTOMATIC_SITE
    if name is not None:
        return f"name={name}"
    if frame.f_globals is globals():  # `log` makes the default run
        return DEFAULT_SITE
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}:{frame.f_lineno}"


# "run" is the default run. This is a dict, because `setdefault` is atomic: threads that call `log` at once
# get the same run.
_default: dict[str, History] = {}


def log(step: int | Mapping[str, Any] | None = None, /, *more: Any, **metrics: Any) -> None:
    """Record metrics in the default run: the cell's in a notebook, the process's in a script.

    Write `log(loss=loss, step=step)`, `log(step, loss=loss)` or `log({"train/loss": loss}, step=step)`.
    """
    # The common calls, `log(loss=loss)` and `log(step, loss=loss)`, skip `_read_arguments`.
    if more or (step is not None and (type(step) is not int or not metrics)):
        step, metrics = _read_arguments((step, *more), metrics)
    history = _default.get("run") or _default.setdefault("run", History())
    step = history._record(metrics, step)
    if service.step_hook is not None:
        service.step_hook(step)


def _read_arguments(positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    dicts = [value for value in positional if isinstance(value, Mapping)]
    steps = [value for value in positional if not isinstance(value, Mapping)]
    if len(dicts) > 1 or len(steps) > 1 or not (dicts or named):
        raise UsageError(
            'Metrics need names: write log(loss=loss, step=step) or log({"loss": loss}, step=step).'
        )
    step = steps[0] if steps else None
    if dicts:
        return step, values.copy_metrics(dicts[0]) | named
    return step, named


def current_default() -> History | None:
    return _default.get("run")


def set_default(history: History | None) -> None:
    """With None, the next `log` starts a new run."""
    _default.clear()
    if history is not None:
        _default["run"] = history
