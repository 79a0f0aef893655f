"""`%ezpz_metrics`: list, name, read and draw runs."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz_nb.history.storage import runfile
from ezpz_nb.notebook.run_list import list_runs
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session.arguments import metrics_parser
from ezpz_nb.session.metrics.dashboard import CellDashboard, SeenRuns
from ezpz_nb.session.metrics.runs import find_run, find_runs, read_table
from ezpz_nb.session.output.target import current_output
from ezpz_nb.views.text import plain

if TYPE_CHECKING:
    import pandas as pd


def serve(seen: SeenRuns, line: str) -> pd.DataFrame | None:
    parser = metrics_parser()
    options = parser.read(line)
    if options.help:
        print(parser.format_help())
        return None
    has_style = options.log_scale or options.smoothing is not None
    plot = options.plot or options.overlay or options.keys or has_style
    asked = {
        "--list": options.list,
        "--name": options.name is not None,
        "--plot": plot,
        "--per-rank": options.per_rank,
    }
    modes = [flag for flag, is_given in asked.items() if is_given]
    if len(modes) > 1:
        raise UsageError(f"{' and '.join(modes)} do not go together: use one at a time.")
    if options.runs:
        clashes = [flag for flag in modes if flag != "--per-rank"]
        if options.run is not None:
            clashes.append("--run")
        if clashes:
            raise UsageError(f"--runs and {clashes[0]} do not go together. --overlay draws several runs.")
        return _one_table(seen, options.runs, options.per_rank)
    if options.list:
        if options.run is not None:  # not refused, since the first release took it
            current_output().write("--list shows every run, so --run has no effect here.\n", "stderr")
        return list_runs(seen)
    if options.name is not None:
        _rename(seen, find_run(seen, options.run), options.name)
    elif plot:
        _plot(seen, options)
    else:
        return read_table(find_run(seen, options.run)).frame(options.per_rank)
    return None


def _one_table(seen: SeenRuns, wanted: list[str], per_rank: bool) -> pd.DataFrame:
    import pandas as pd

    from ezpz_nb.views.dashboard import labels

    paths = find_runs(seen, wanted)
    names = labels([{"name": runfile.read_header(path)["name"], "path": str(path)} for path in paths])
    frames = [read_table(path).frame(per_rank) for path in paths]
    not_finite = {name: frame.attrs.pop("not_finite") for name, frame in zip(names, frames) if frame.attrs}
    table = pd.concat(frames, ignore_index=True)
    unused_name = "run"  # for a metric that is itself called run
    while unused_name in table:
        unused_name += "_"
    table = table.rename(columns={"run": unused_name})
    run_column = []
    for name, frame in zip(names, frames):
        run_column += [name] * len(frame)
    table.insert(0, "run", run_column)
    table.attrs = {"not_finite": not_finite} if not_finite else {}
    return table


def _rename(seen: SeenRuns, path: Path, name: str) -> None:
    if not name.strip():
        raise UsageError("A run's name cannot be empty.")
    before = runfile.read_header(path)["name"]
    try:
        runfile.rename(path, name)
    except OSError as error:
        raise UsageError(f"Cannot rename the run in {path}: {error.strerror}.") from None
    seen.rename(path, plain(name, 80))
    print(f"Run {plain(before)} is now {plain(name)}.")


def _plot(seen: SeenRuns, options: argparse.Namespace) -> None:
    from ezpz_nb.history.storage.run_curves import MAX_RUNS_SHOWN, make_dashboard_data
    from ezpz_nb.views.dashboard import Style

    smoothing = options.smoothing or 0.0
    if not 0 <= smoothing < 1:
        raise UsageError(f"--smoothing must be at least 0 and below 1, not {smoothing:g}. Try 0.8.")
    paths = find_runs(seen, [options.run, *options.overlay])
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
    dashboard = CellDashboard(seen, current_output(), lambda: ClusterStatus("idle"))
    dashboard.style = Style(options.log_scale, smoothing)
    dashboard.show([run for run in make_dashboard_data(runs, options.keys)["runs"] if run["curves"]])
