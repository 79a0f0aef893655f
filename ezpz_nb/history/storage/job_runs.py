"""Ties runs to the `ezpz-nb submit` whose ranks wrote them, wherever their files are."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ezpz_nb.job.batch import BatchJob

VARIABLE = "EZPZ_NB_SUBMISSION"  # JSON: its `folder`, its first job's `id`, and its `parameters`
PARENT = Path("outputs", "jobs")  # of the submissions' folders
_LIST = Path("state", "runs.jsonl")  # a path on each line


def current() -> dict[str, Any] | None:
    """The submission that this process belongs to, if any."""
    with contextlib.suppress(KeyError, ValueError):
        return dict(json.loads(os.environ[VARIABLE]))
    return None


def note(path: Path) -> None:
    """Add a new run's file to the current submission's list."""
    if submission := current():
        with contextlib.suppress(OSError), open(submission["folder"] / _LIST, "a") as file:
            file.write(json.dumps(str(path)) + "\n")


def runs_of(folder: Path) -> list[Path]:
    """The files of a submission's runs, the most recently written one last."""
    modified_at = {}
    with contextlib.suppress(OSError), open(folder / _LIST) as lines:
        for line in lines:
            with contextlib.suppress(OSError, ValueError):
                path = Path(json.loads(line))
                modified_at[path] = path.stat().st_mtime
    return sorted(modified_at, key=modified_at.__getitem__)


def is_meant(job: BatchJob, wanted: str) -> bool:
    """Whether `wanted` is the job's name or id. A PBS id such as `12.server` may be given as 12."""
    if not wanted:
        return False
    short_id = (job.job_id or "").partition(".")[0]
    return wanted in (job.name, job.job_id, short_id)
