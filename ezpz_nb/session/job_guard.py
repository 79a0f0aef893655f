"""Cancels a queued job whose kernel goes: `python -m ezpz_nb.session.job_guard FOLDER CLAIM`.

It runs beside the kernel, from before the submission until the kernel has reached the job. From then on the
job ends itself.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time
from pathlib import Path

from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.ranks.cluster_dir import ClusterDir
from ezpz_nb.system.processes import is_running

_POLL_SECONDS = 0.5
_SEARCH_SECONDS = 15 * 60  # for a submission that the scheduler may yet accept
_LONGEST_PAUSE_SECONDS = 30.0


def _is_given_up(job: BatchJob, folder: ClusterDir, guarded: str) -> bool:
    kernel, deadline = folder.holder("owner"), math.inf
    while not job.withdrawn:
        record = folder.read_record()
        if not record or record["claim"] != guarded:  # a kernel has reached the job, or has taken it over
            return job.withdrawn
        if deadline == math.inf and not is_running(kernel):
            deadline = time.time() + 60 * record["settings"]["keep"]
            folder.note_lease_end(deadline)
        if time.time() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
    return True


def main(path: Path, claim: str) -> None:
    folder, pause = ClusterDir(path), _POLL_SECONDS
    if not _is_given_up(BatchJob.open(path), folder, claim):
        return
    folder.retire()
    deadline = time.monotonic() + _SEARCH_SECONDS
    while path.exists() and time.monotonic() < deadline:
        with contextlib.suppress(UsageError):
            (job := BatchJob.open(path)).cancel()
            if job.job_id:
                return
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
