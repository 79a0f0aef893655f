"""Finds a run by its name, its path or its place among the latest."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.storage import job_runs, runfile
from ezpz_nb.job.batch import BatchJob, all_jobs
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.metrics.dashboard import SeenRuns, describe_problem
from ezpz_nb.session.output.target import current_output
from ezpz_nb.system.files import absolute
from ezpz_nb.views.text import plain

if TYPE_CHECKING:
    from ezpz_nb.history.storage.table import Table


def headers(seen: SeenRuns) -> dict[Path, dict[str, Any]]:
    """Headers, oldest first: the runs of this folder and its jobs, then those that this kernel has seen."""
    found = {}
    drawn = seen.paths
    paths = {*absolute(runfile.RUNS_FOLDER).glob(f"*/{runfile.FILE_NAME}"), *drawn}
    for folder in absolute(job_runs.PARENT).glob("*/"):
        paths.update(job_runs.runs_of(folder))
    for path in paths:
        try:
            found[path] = runfile.read_header(path)
        except UsageError:
            continue  # asking for it by its path says what is wrong with it
    drawn_order = {path: index for index, path in enumerate(drawn)}
    in_order = sorted(found, key=lambda path: (drawn_order.get(path, -1), started_at(found[path])))
    return {path: found[path] for path in in_order}


def started_at(header: dict[str, Any]) -> float:
    started = header.get("started")
    return started if isinstance(started, (int, float)) else 0


def find_run(seen: SeenRuns, wanted: str | None) -> Path:
    """Return the file of the run `wanted`, by default the latest.

    If that run has no file, this raises and does not fall back to an earlier run. If its file lacks rows,
    this warns.
    """
    meant = list(seen.files.values())
    if wanted is not None and str(wanted) != "-1":
        meant = [file for file in meant if file["name"] == str(wanted)]
    if meant and not meant[-1]["path"]:
        raise UsageError(
            f"The run {meant[-1]['name']} has no file. {meant[-1]['problem']} "
            "%ezpz_metrics --list shows the runs that have one."
        )
    path = _find_file(seen, wanted)
    for file in seen.incomplete:
        if file["path"] == str(path):
            current_output().write(describe_problem(file), "stderr")
    return path


def find_runs(seen: SeenRuns, wanted: Sequence[str | None]) -> list[Path]:
    """Return each run's file once. Where several runs share a name, repeating it means the next older one."""
    paths: list[Path] = []
    for name in wanted:
        path = find_run(seen, name)
        if path in paths:
            same_name = [other for other, header in headers(seen).items() if header["name"] == name]
            path = next((other for other in reversed(same_name) if other not in paths), path)
        paths.append(path)
    return list(dict.fromkeys(paths))


def _find_file(seen: SeenRuns, wanted: str | None) -> Path:
    if wanted is None and seen.paths:
        latest = seen.paths[-1]
        if not latest.exists():
            raise UsageError(
                f"Rank 0 wrote the latest run to {latest}, which is gone or not visible from this "
                "host. Work in a folder that the notebook and rank 0 share, or choose another run with --run."
            )
        _mention_newer(latest)
        return latest
    runs = headers(seen)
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
    jobs = [job for job in all_jobs() if job_runs.is_meant(job, wanted) and "submission" in job.details]
    if jobs:
        return _latest_of(jobs[-1])
    try:
        if wanted and Path(wanted).expanduser().exists():
            return runfile.locate(wanted)
    except (OSError, RuntimeError, ValueError):
        pass  # not a path at all
    hint = "Nothing has been logged yet."
    if runs:
        latest_five = list(runs.values())[-5:]
        names = ", ".join(plain(header["name"], 40) for header in reversed(latest_five))
        hint = f"The latest are {names}; %ezpz_metrics --list shows all."
    raise UsageError(f"There is no run {plain(wanted, 80)!r}. {hint}")


def _latest_of(job: BatchJob) -> Path:
    if paths := job_runs.runs_of(Path(job.details["submission"])):
        return paths[-1]
    raise UsageError(f"{job} has logged nothing yet: `ezpz-nb jobs` shows whether it runs.")


def _mention_newer(own: Path) -> None:
    """Say so if the latest submitted job has a newer run than `own`, since the user may mean that one."""
    if job_runs.current():  # this kernel is itself in a submitted job
        return
    folders = sorted(job_runs.PARENT.glob("*/"))
    paths = job_runs.runs_of(folders[-1]) if folders else []
    if not paths:
        return
    newest = paths[-1]
    with contextlib.suppress(OSError, UsageError):
        job = runfile.read_header(newest).get("job")
        if job and newest.stat().st_mtime > own.stat().st_mtime:
            text = f"This is the kernel's own run. A submitted job has a newer one: --run {plain(job)}\n"
            current_output().write(text, "stderr")


def read_table(path: Path) -> Table:
    from ezpz_nb.history.storage.table import Table

    return Table.from_rows(runfile.read_rows(path))
