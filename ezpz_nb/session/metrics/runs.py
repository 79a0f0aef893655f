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
    submitted = (path for folder in absolute(job_runs.PARENT).glob("*/") for path in job_runs.runs_of(folder))
    for path in {*absolute(runfile.RUNS_FOLDER).glob(f"*/{runfile.FILE_NAME}"), *submitted, *drawn}:
        try:
            found[path] = runfile.read_header(path)
        except UsageError:
            continue  # asking for it by its path says what is wrong with it
    order = {path: place for place, path in enumerate(drawn)}
    return dict(sorted(found.items(), key=lambda item: (order.get(item[0], -1), started_at(item[1]))))


def started_at(header: dict[str, Any]) -> float:
    started = header.get("started")
    return started if isinstance(started, (int, float)) else 0


def find_run(seen: SeenRuns, wanted: str | None) -> Path:
    """Never an earlier run in place of one that has no file, and never a part of one without a word."""
    files = list(seen.files.values())
    meant = files if wanted is None or str(wanted) == "-1" else [f for f in files if f["name"] == str(wanted)]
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
    """Each run once. Where several share a name, saying it again means the next older one."""
    paths: list[Path] = []
    for name in wanted:
        path = find_run(seen, name)
        if path in paths:
            namesakes = [other for other, header in headers(seen).items() if header["name"] == name]
            path = next((other for other in reversed(namesakes) if other not in paths), path)
        paths.append(path)
    return list(dict.fromkeys(paths))


def _find_file(seen: SeenRuns, wanted: str | None) -> Path:
    if wanted is None and seen.paths:
        if not (latest := seen.paths[-1]).exists():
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
    if jobs := [job for job in all_jobs() if job_runs.is_meant(job, wanted) and "submission" in job.details]:
        return _latest_of(jobs[-1])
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


def _latest_of(job: BatchJob) -> Path:
    if paths := job_runs.runs_of(Path(job.details["submission"])):
        return paths[-1]
    raise UsageError(f"{job} has logged nothing yet: `ezpz-nb jobs` shows whether it runs.")


def _mention_newer(own: Path) -> None:
    """Whoever has just submitted this notebook may mean the job's run."""
    folders = sorted(job_runs.PARENT.glob("*/")) if not job_runs.current() else []
    for path in job_runs.runs_of(folders[-1])[-1:] if folders else ():
        with contextlib.suppress(OSError, UsageError):
            job = runfile.read_header(path).get("job")
            if job and path.stat().st_mtime > own.stat().st_mtime:
                text = f"This is the kernel's own run. A submitted job has a newer one: --run {plain(job)}\n"
                current_output().write(text, "stderr")


def read_table(path: Path) -> Table:
    from ezpz_nb.history.storage.table import Table

    return Table.from_rows(runfile.read_rows(path))
