"""Ties runs to the `ezpz-nb submit` whose ranks wrote them, wherever their files are."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ezpz_nb.job.batch import BatchJob

VARIABLE = "EZPZ_NB_SUBMISSION"  # JSON: its `folder`, its first job's `id`, and the `parameters` of --set
PARENT = Path("outputs", "jobs")  # of the submissions' folders
_LIST = Path("state", "runs.jsonl")  # a path on each line


def current() -> dict[str, Any] | None:
    with contextlib.suppress(KeyError, ValueError):
        return dict(json.loads(os.environ[VARIABLE]))
    return None


def note(path: Path) -> None:
    if submission := current():
        with contextlib.suppress(OSError), open(submission["folder"] / _LIST, "a") as file:
            file.write(json.dumps(str(path)) + "\n")


def runs_of(folder: Path) -> list[Path]:
    """The one that was written last comes last."""
    changed = {}
    with contextlib.suppress(OSError), open(folder / _LIST) as lines:
        for line in lines:
            with contextlib.suppress(OSError, ValueError):
                path = Path(json.loads(line))
                changed[path] = path.stat().st_mtime
    return sorted(changed, key=changed.__getitem__)


def is_meant(job: BatchJob, wanted: str) -> bool:
    """PBS's `12.server` may be called 12."""
    return bool(wanted) and wanted in (job.name, job.job_id, (job.job_id or "").partition(".")[0])
