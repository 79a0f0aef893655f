"""What one `ezpz-nb submit` leaves in its own folder under outputs/jobs.

A submission is a chain of jobs, each of which waits for the end of the one before. Without --requeue there
is one job.
"""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ezpz_nb.job.batch import BatchJob, all_jobs
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_versioned, write_whole

VERSION = 1
_STATE = "state"
_JOB_RECORD_FILE = "leg-{}.json"
NUMBER_KEY = "leg"  # in a BatchJob's details, for its place in the chain

JobOutcome = Literal["running", "finished", "failed", "cancelled", "signalled", "rank died"]


@dataclass
class JobRecord:
    """What one job of the chain has written about itself."""

    number: int  # its place in the chain, from 0
    job: str  # as in "Slurm job 12"
    began: float
    end_time: float  # of its time limit
    seen: float  # when it was last known to run
    resumed_from: str | None = None  # a snapshot
    outcome: JobOutcome = "running"  # it stays so if the job vanishes
    message: str = ""
    exit_code: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def ends_the_chain(self) -> bool:
        return self.outcome in ("finished", "failed", "cancelled")


@dataclass(frozen=True)
class Submission:
    folder: Path
    kind: Literal["notebook", "script"]
    source: str  # the original's absolute path; empty for a module or a command
    program: list[str]  # of a script, as `ezpz-nb launch` takes it
    output: str
    launch: LaunchOptions
    seconds: int
    requeue: int
    parameters: dict[str, str]  # from --set, as Python
    max_restarts: int | None = None

    @classmethod
    def open(cls, folder: Path) -> Submission:
        path = folder / _STATE / "submission.json"
        record = read_versioned(path, "record of a submission", VERSION)
        try:
            del record["version"]
            record["launch"] = LaunchOptions(**record["launch"])
            return cls(folder, **record)
        except (KeyError, TypeError):
            raise UsageError(f"{path} is damaged: submit again.") from None

    @property
    def state(self) -> Path:
        """The folder of all that is not for the user."""
        return self.folder / _STATE

    @property
    def copy(self) -> Path:
        """The copy of the notebook or script that the jobs run."""
        return self.state / "source" / Path(self.source).name

    @property
    def snapshots(self) -> Path:
        return self.folder / "snapshots"

    def write(self) -> None:
        fields = asdict(self)
        del fields["folder"]
        self.write_record("submission.json", fields)

    def write_record(self, name: str, fields: dict[str, Any]) -> None:
        write_whole(self.state / name, json.dumps({"version": VERSION, **fields}))

    def read_record(self, name: str) -> dict[str, Any] | None:
        path = self.state / name
        if not path.exists():
            return None
        record = read_versioned(path, "record of a submission", VERSION)
        del record["version"]
        return record

    def job_records(self) -> list[JobRecord]:
        """Return the records of the jobs that have begun."""
        records = [self.read_record(_JOB_RECORD_FILE.format(number)) for number in range(self.requeue + 1)]
        try:
            return [JobRecord(**record) for record in records if record]
        except TypeError:
            raise UsageError(f"The record of a job in {self.state} is damaged: submit again.") from None

    def write_job_record(self, record: JobRecord) -> None:
        record.seen = time.time()
        with contextlib.suppress(UsageError):  # a full disk must not end the training
            self.write_record(_JOB_RECORD_FILE.format(record.number), asdict(record))

    def jobs(self) -> list[BatchJob]:
        own = [job for job in all_jobs() if job.details.get("submission") == str(self.folder)]
        return sorted(own, key=number_of)


def number_of(job: BatchJob) -> int:
    """Return a job's place in its chain. One that a cell submitted stands alone, and has 0."""
    return job.details.get(NUMBER_KEY, 0)
