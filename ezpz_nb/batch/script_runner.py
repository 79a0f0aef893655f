"""Runs a script that was submitted with --requeue under `%run`, so that the next job can go on with it."""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import time
from pathlib import Path
from typing import Any

from ezpz_nb.batch.chain import ThisJob
from ezpz_nb.batch.job_rules import JobRules
from ezpz_nb.batch.submission import Submission
from ezpz_nb.protocol.errors import CellError, EzpzError, RankDied
from ezpz_nb.protocol.requests import SUBMITTED_SCRIPT
from ezpz_nb.session import ending, stopping
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.output.target import Output, divert_output
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.state_dir import read_text

# Such a script sees to the end of its job itself, or has state in a library that no snapshot holds.
_ON_ITS_OWN = re.compile(r"\bsignal\.signal\(|\bimport (horovod|mpi4py)|\bfrom (horovod|mpi4py)\b")
_SNAPSHOTS_TO_RETAIN = 2
_SIGNAL_SECONDS = 3.0  # a scheduler may end the ranks just before it tells this process


def why_not_resumable(source: str) -> str:
    """Say why each job has to run this program from its top, or return "". `source` is its file, if any."""
    if not source:
        return "it is no script file"
    found = _ON_ITS_OWN.search(read_text(Path(source), "script"))
    return f"it has `{found[0].rstrip('(')}`" if found else ""


class _Log(Output):
    has_limit = False


class _CutOff(BaseException):
    """The scheduler is ending this job."""


def run(this_job: ThisJob) -> None:
    submission = this_job.submission
    earlier = _resumable(submission)
    if not this_job.begin(str(earlier[-1].path) if earlier else None):
        return
    folders.remove_unfinished(submission.snapshots)

    def on_signal(number: int, _: Any) -> None:
        this_job.note_time_limit(number)
        if this_job.record.outcome == "running":
            this_job.cut_off()
            raise _CutOff

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *this_job.job.scheduler.time_limit_signals):
        signal.signal(number, on_signal)
    divert_output(_Log())
    described = {"copy": str(submission.copy), "file": submission.source, "arguments": submission.program}
    os.environ[SUBMITTED_SCRIPT] = json.dumps(described)
    cluster = Cluster()
    cluster.wrappers.append(JobRules(cluster, submission))
    cluster.session.snapshots.on_captured = lambda _: lambda _: _remove_old_snapshots(submission)
    try:
        _run_to_end(this_job, cluster, earlier[-1] if earlier else None)
    except _CutOff:
        ending.end_soon(cluster.session)
    finally:
        stopping.stop(cluster.session)


def _run_to_end(this_job: ThisJob, cluster: Cluster, snapshot: Snapshot | None) -> None:
    submission, job = this_job.submission, this_job.job
    try:
        if not (snapshot and _go_on(cluster, snapshot)):
            if this_job.earlier:
                print("The script runs from its top, so it has to load its own checkpoint.", flush=True)
            path = shlex.quote(str(submission.copy)).replace("$", "$$").replace("{", "{{").replace("}", "}}")
            cluster.run(f"%run -G {path}")
    except RankDied as error:
        print(error, flush=True)
        time.sleep(_SIGNAL_SECONDS)
        this_job.end("failed" if this_job.is_last() else "rank died", f"{job} lost a rank.")
    except CellError as error:
        print(error, flush=True)
        code = int(error.evalue) % 256 if error.ename == "SystemExit" and error.evalue.isdecimal() else 1
        this_job.end("failed", f"{job} failed, with exit code {code}.", code)
    else:
        this_job.end("finished", f"{job} finished.")
        for each in folders.listed(parent=submission.snapshots):
            each.remove()


def _go_on(cluster: Cluster, snapshot: Snapshot) -> bool:
    """Return False if the script could not go on, as when it needs state that no snapshot holds."""
    try:
        cluster.restore(snapshot.path)
        cluster.resume()
    except EzpzError as error:
        has_got_further = cluster.session.snapshots.latest() not in (None, snapshot)
        if isinstance(error, RankDied) or has_got_further:
            raise
        print(f"{error}\nSo the script cannot go on from {snapshot.describe()}.", flush=True)
        cluster.restart()
        return False
    return True


def _resumable(submission: Submission) -> list[Snapshot]:
    return [each for each in folders.listed(parent=submission.snapshots) if each.can_go_on_with(None)]


def _remove_old_snapshots(submission: Submission) -> None:
    """The latest ones stay, and so do the latest from which the script can go on."""
    found = folders.listed(parent=submission.snapshots)
    needed = [*found[-1:], *_resumable(submission)[-_SNAPSHOTS_TO_RETAIN:]]
    for each in found:
        if each not in needed:
            each.remove()
