"""What the runner asks of its kernel, between the notebook's cells."""

from __future__ import annotations

from pathlib import Path

from ezpz_nb.batch.job_cluster import JobCluster
from ezpz_nb.batch.resuming_cluster import ResumingCluster
from ezpz_nb.batch.submission import Submission
from ezpz_nb.notebook import magics
from ezpz_nb.system.shell import current_shell

cluster: JobCluster


def set_up(folder: str) -> None:
    """The notebook's own `%load_ext ezpz_nb` then finds the magics in place."""
    global cluster
    shell, submission = current_shell(), Submission.open(Path(folder))
    cluster = ResumingCluster(submission, shell.user_ns) if submission.requeue else JobCluster(submission)
    magics.register(shell, cluster)


def begin_cell(index: int) -> None:
    cluster.cell = index
