"""What the runner asks of its kernel, between the notebook's cells."""

from __future__ import annotations

import sys
from pathlib import Path

from ezpz_nb.batch.job_cluster import JobCluster
from ezpz_nb.batch.resuming_cluster import ResumingCluster
from ezpz_nb.batch.submission import Submission
from ezpz_nb.notebook import magics
from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.system.shell import current_shell

cluster: JobCluster


def set_up(folder: str) -> None:
    """The notebook's own `%load_ext ezpz_nb` then finds the magics in place."""
    global cluster
    shell, submission = current_shell(), Submission.open(Path(folder))
    cluster = ResumingCluster(submission, shell.user_ns) if submission.requeue else JobCluster(submission)
    magics.register(shell, cluster)


def begin_cell(number: int) -> None:
    cluster.cell = number


def describe_error() -> str:
    """The last cell's, in a line."""
    error = getattr(sys, "last_value", None)
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, CellError) and error.ename and first_line.endswith(":"):
        first_line += " " + error.evalue.strip().partition("\n")[0]
    return first_line if isinstance(error, EzpzError) else f"{type(error).__name__}: {first_line}"
