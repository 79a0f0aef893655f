"""What one `ezpz-nb submit` leaves in its own folder under outputs/jobs.

A submission is a chain of jobs, each of which waits for the end of the one before. A job's part in the work
is a leg. Without --requeue there is one.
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

Outcome = Literal["running", "finished", "failed", "cancelled", "signalled", "rank died"]


@dataclass
class Leg:
    number: int  # from 0
    job: str  # as in "Slurm job 12"
    began: float
    end_time: float  # of its time limit
    seen: float  # when it was last known to run
    resumed_from: str | None = None  # a snapshot
    outcome: Outcome = "running"  # it stays so if the job vanishes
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

    @classmethod
    def open(cls, folder: Path) -> Submission:
        path = folder / _STATE / "submission.json"
        record = read_versioned(path, "record of a submission", VERSION)
        try:
            del record["version"]
            return cls(folder, **{**record, "launch": LaunchOptions(**record["launch"])})
        except (KeyError, TypeError):
            raise UsageError(f"{path} is damaged: submit again.") from None

    @property
    def state(self) -> Path:
        """The folder of all that is not for the user."""
        return self.folder / _STATE

    @property
    def copy(self) -> Path:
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
        if not (path := self.state / name).exists():
            return None
        record = read_versioned(path, "record of a submission", VERSION)
        del record["version"]
        return record

    def legs(self) -> list[Leg]:
        """Those that have begun."""
        records = (self.read_record(f"leg-{number}.json") for number in range(self.requeue + 1))
        try:
            return [Leg(**record) for record in records if record]
        except TypeError:
            raise UsageError(f"The record of a job in {self.state} is damaged: submit again.") from None

    def note(self, leg: Leg) -> None:
        leg.seen = time.time()
        with contextlib.suppress(UsageError):  # a full disk must not end the training
            self.write_record(f"leg-{leg.number}.json", asdict(leg))

    def jobs(self) -> list[BatchJob]:
        own = [job for job in all_jobs() if job.details.get("submission") == str(self.folder)]
        return sorted(own, key=lambda job: job.details["leg"])
