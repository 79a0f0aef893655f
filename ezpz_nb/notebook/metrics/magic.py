"""`%ezpz_metrics`: find, list, name, read and draw runs."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.storage import runfile
from ezpz_nb.notebook.arguments import metrics_parser
from ezpz_nb.notebook.output.target import current_output
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.views.text import plain

if TYPE_CHECKING:
    import pandas as pd

    from ezpz_nb.history.storage.table import Table
    from ezpz_nb.notebook.metrics.dashboard import Metrics


def serve(metrics: Metrics, line: str) -> pd.DataFrame | None:
    parser = metrics_parser()
    options = parser.read(line)
    if options.help:
        print(parser.format_help())
        return None
    plot = (
        options.plot or options.overlay or options.keys or options.log_scale or options.smoothing is not None
    )
    asked = {
        "--list": options.list,
        "--name": options.name is not None,
        "--plot": plot,
        "--per-rank": options.per_rank,
    }
    if len(together := [flag for flag, given in asked.items() if given]) > 1:
        raise UsageError(f"{' and '.join(together)} do not go together: use one at a time.")
    if options.list:
        return _list_runs(metrics)
    if options.name is not None:
        _rename(metrics, find_run(metrics, options.run), options.name)
    elif plot:
        _plot(metrics, options)
    else:
        return metrics.frame(options.per_rank, options.run)
    return None


def _runs(metrics: Metrics) -> dict[Path, dict[str, Any]]:
    """Headers, oldest first: the runs in this folder's outputs, and then those that this kernel has seen."""
    found = {}
    seen = list(metrics.seen)
    for path in {*runfile.RUNS_FOLDER.absolute().glob(f"*/{runfile.FILE_NAME}"), *seen}:
        try:
            found[path] = runfile.read_header(path)
        except UsageError:
            continue  # asking for it by its path says what is wrong with it
    order = {path: place for place, path in enumerate(seen)}
    return dict(sorted(found.items(), key=lambda item: (order.get(item[0], -1), _started(item[1]))))


def _started(header: dict[str, Any]) -> float:
    started = header.get("started")
    return started if isinstance(started, (int, float)) else 0


def find_run(metrics: Metrics, wanted: str | None) -> Path:
    if wanted is None and metrics.latest is not None:
        if not metrics.latest.exists():
            raise UsageError(
                f"Rank 0 wrote the latest run to {metrics.latest}, which is gone or not visible from this "
                "host. Work in a folder that the notebook and rank 0 share, or choose another run with --run."
            )
        return metrics.latest
    runs = _runs(metrics)
    if wanted is None:
        if not runs:
            raise UsageError("Nothing has been logged yet: call ezpz.log(loss=...) in a %%distributed cell.")
        return list(runs)[-1]
    wanted = str(wanted)
    for path, header in reversed(runs.items()):
        if wanted in (header["name"], path.parent.name):
            return path
    if wanted in [str(-back) for back in range(1, len(runs) + 1)]:
        return list(runs)[int(wanted)]
    try:
        if wanted and Path(wanted).expanduser().exists():
            return runfile.locate(wanted)
    except (OSError, RuntimeError, ValueError):
        pass  # not a path at all
    names = ", ".join(plain(header["name"], 40) for header in list(runs.values())[:-6:-1])
    hint = (
        f"The latest are {names}; %ezpz_metrics --list shows all." if runs else "Nothing has been logged yet."
    )
    raise UsageError(f"There is no run {plain(wanted, 80)!r}. {hint}")


def read_table(path: Path) -> Table:
    from ezpz_nb.history.storage.table import Table

    return Table.from_rows(runfile.read_rows(path))


def _list_runs(metrics: Metrics) -> pd.DataFrame:
    from datetime import datetime

    import pandas as pd

    here = Path.cwd()
    rows = [
        (
            header["name"],
            datetime.fromtimestamp(int(_started(header))),
            header.get("world_size"),
            str(path.relative_to(here) if path.is_relative_to(here) else path),
        )
        for path, header in _runs(metrics).items()
    ]
    return pd.DataFrame(rows, columns=["name", "started", "ranks", "path"])


def _rename(metrics: Metrics, path: Path, name: str) -> None:
    if not name.strip():
        raise UsageError("A run's name cannot be empty.")
    before = runfile.read_header(path)["name"]
    try:
        runfile.rename(path, name)
    except OSError as error:
        raise UsageError(f"Cannot rename the run in {path}: {error.strerror}.") from None
    metrics.rename(path, plain(name, 80))
    print(f"Run {plain(before)} is now {plain(name)}.")


def _plot(metrics: Metrics, options: argparse.Namespace) -> None:
    from ezpz_nb.history.pipeline.gatherer import MAX_RUNS_SHOWN, make_snapshot
    from ezpz_nb.views.dashboard import Style

    smoothing = options.smoothing or 0.0
    if not 0 <= smoothing < 1:
        raise UsageError(f"--smoothing must be at least 0 and below 1, not {smoothing:g}. Try 0.8.")
    paths = list(dict.fromkeys(find_run(metrics, name) for name in [options.run, *options.overlay]))
    if len(paths) > MAX_RUNS_SHOWN:
        raise UsageError(f"One chart holds up to {MAX_RUNS_SHOWN} runs, not {len(paths)}.")
    runs = [read_table(path).to_run(runfile.read_header(path)["name"]) for path in paths]
    for run, path in zip(runs, paths):
        run.path = path
    known = list(dict.fromkeys(key for run in runs for key in run.curves))
    if not known:
        raise UsageError("That run has no rows yet, so there is nothing to draw.")
    for key in options.keys:
        if key not in known:
            raise UsageError(f"There is no metric {key!r}: choose from {plain(', '.join(known), 400)}.")
    dashboard = metrics.open(current_output(), lambda: ClusterStatus("idle"))
    dashboard.style = Style(options.log_scale, smoothing)
    dashboard.show([run for run in make_snapshot(runs, options.keys)["runs"] if run["curves"]])
