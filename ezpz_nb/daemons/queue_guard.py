"""Cancels a queued job whose kernel has gone: `python -m ezpz_nb.daemons.queue_guard FOLDER CLAIM`.

It runs beside the kernel, from before the submission until the kernel has reached the job. From then on the
job's head process ends the job. CLAIM is the token in the job's record that says which kernel waits for it.
"""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path

from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.processes import is_running

_POLL_SECONDS = 0.5
_SEARCH_SECONDS = 15 * 60  # for a submission that the scheduler may yet accept
_LONGEST_PAUSE_SECONDS = 30.0


def _must_cancel(job: BatchJob, folder: ClusterDir, claim: str) -> bool:
    """Wait until the job is abandoned, or until it needs this guard no more."""
    kernel = folder.holder("submitter")
    deadline = None
    while not job.withdrawn:
        record = folder.read_record()
        if not record or record["claim"] != claim:  # a kernel has reached the job, or has taken it over
            return job.withdrawn
        if deadline is None and not is_running(kernel):
            deadline = time.time() + 60 * record["settings"]["keep"]
            folder.note_lease_end(deadline)
        if deadline is not None and time.time() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
    return True


def main(path: Path, claim: str) -> None:
    folder = ClusterDir(path)
    if not _must_cancel(BatchJob.open(path), folder, claim):
        return
    folder.retire()
    deadline = time.monotonic() + _SEARCH_SECONDS
    pause = _POLL_SECONDS
    while path.exists() and time.monotonic() < deadline:
        with contextlib.suppress(UsageError):
            job = BatchJob.open(path)
            job.cancel()
            if job.job_id:
                return
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        time.sleep(pause)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
