"""What the runner asks of its kernel, between the notebook's cells."""

from __future__ import annotations

import os
import signal
import sys
import threading
from pathlib import Path

from ezpz_nb.batch.job_rules import JobRules
from ezpz_nb.batch.resuming import Resumer
from ezpz_nb.batch.submission import Submission
from ezpz_nb.notebook import magics
from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.session import ending, stopping
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.system.lifetime import WARNINGS
from ezpz_nb.system.shell import current_shell

cluster: Cluster
job: JobRules | Resumer  # the cluster's outermost wrapper


def set_up(folder: str) -> None:
    """Register the magics with this job's cluster. The notebook's own `%load_ext ezpz_nb` leaves them so."""
    global cluster, job
    shell = current_shell()
    submission = Submission.open(Path(folder))
    # In JupyterLab, the modules beside a notebook are found where the working directory is looked in.
    sys.path.insert(
        sys.path.index("") if "" in sys.path else len(sys.path), os.path.dirname(submission.source)
    )
    cluster = Cluster()
    job = rules = JobRules(cluster, submission)
    cluster.wrappers.append(rules)
    if submission.requeue:
        job = Resumer(cluster, rules, submission, shell.user_ns)
        cluster.wrappers.insert(0, job)
    magics.register(shell, cluster)
    for number in WARNINGS:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=_save_and_exit).start())


def _save_and_exit() -> None:
    """The job is ending. A caretaker could take the last save too, but not enter it in the journal."""
    try:
        ending.end_soon(cluster.session)
    finally:
        os._exit(1)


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
