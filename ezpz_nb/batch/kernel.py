"""What the runner asks of its kernel, between the notebook's cells."""

from __future__ import annotations

import sys
from pathlib import Path

from ezpz_nb.batch.job_rules import JobRules
from ezpz_nb.batch.resuming import Resumer
from ezpz_nb.batch.submission import Submission
from ezpz_nb.notebook import magics
from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.session import stopping
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.system.shell import current_shell

cluster: Cluster
job: JobRules | Resumer  # the cluster's outermost wrapper


def set_up(folder: str) -> None:
    """Register the magics with this job's cluster. The notebook's own `%load_ext ezpz_nb` leaves them so."""
    global cluster, job
    shell = current_shell()
    submission = Submission.open(Path(folder))
    cluster = Cluster()
    job = rules = JobRules(cluster, submission)
    cluster.wrappers.append(rules)
    if submission.requeue:
        job = Resumer(cluster, rules, submission, shell.user_ns)
        cluster.wrappers.insert(0, job)
    magics.register(shell, cluster)


def begin_cell(number: int) -> None:
    if isinstance(job, Resumer):
        job.cell = number


def stop() -> None:
    """End the ranks after the last snapshot. The notebook did not ask for that, so it is no operation."""
    stopping.stop(cluster.session)


def describe_error() -> str:
    """Return the last cell's error in one line."""
    error = getattr(sys, "last_value", None)
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, CellError) and error.ename and first_line.endswith(":"):
        first_line += " " + error.evalue.strip().partition("\n")[0]
    return first_line if isinstance(error, EzpzError) else f"{type(error).__name__}: {first_line}"
