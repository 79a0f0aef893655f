"""The batch jobs that ezpz_nb submits. Each has a private folder and a random job name.

Jobs are looked up by name, because a scheduler may reuse an id, and because the name is known even when the
submit command never printed an id.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import socket
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ezpz_nb.job.hosts.allocation import SCHEDULER_NAMES, Allocation, JobStatus
from ezpz_nb.job.launch.environment import without_stale
from ezpz_nb.job.launch.job_plan import fit_to_site, require_mpi
from ezpz_nb.job.launch.job_script import ENVIRONMENT, LOG, WITHDRAWN_MARKER, as_exports, build_script
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.machines import site_for
from ezpz_nb.job.schedulers import batch_scheduler, scheduler_named
from ezpz_nb.job.schedulers.base import BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.programs import ProgramOutput, ask
from ezpz_nb.system.state_dir import read_versioned, state_folder, state_home, write_whole, writing_in

VERSION = 1
SUBMIT_SECONDS = 120.0
_LEAVING_SECONDS = 180.0  # how long a submission waits for a job that has ended to leave a full queue
_RECENT_JOBS = 5  # of a queue, which are asked whether they are leaving it

# The files in a job's folder, besides those that its script uses:
_RECORD = "job.json"
_FINAL_STATUS = "ended.json"  # the last status that the scheduler gave for the job, once it was ending
_FORGOTTEN_MARKER = "forgotten"  # the scheduler no longer lists the job
_GIVEN_BACK_MARKER = "given-back"

_RECORD_TYPES: dict[str, type | tuple[type, ...]] = {
    "scheduler": str,
    "title": str,
    "cwd": str,
    "host": str,
    "request": dict,
    "details": dict,
    "variables": dict,
    "submitted_at": (int, float),
    "job_id": (str, type(None)),
}


class QueueFull(UsageError):
    """The scheduler refused a job because the user has as many as the queue allows."""


@dataclass
class BatchJob:
    folder: Path
    scheduler: BatchScheduler
    request: JobRequest
    title: str
    cwd: str
    details: dict[str, Any]
    host: str = field(default_factory=socket.gethostname)
    submitted_at: float = field(default_factory=time.time)
    job_id: str | None = None
    # Environment variables that the scheduler's commands need to find the job, such as SLURM_CLUSTERS.
    variables: dict[str, str] = field(default_factory=dict)
    # Until it is submitted: what the job asks for and its script, for each queue that is still to be tried.
    drafts: list[tuple[JobSpec, str]] = field(default_factory=list)

    @classmethod
    def prepare(
        cls,
        request: JobRequest,
        command: Callable[[Path], Sequence[str]],
        *,
        title: str,
        ranks_per_node: int | None = None,
        launch: LaunchOptions | None = None,
        jobs: int = 1,
        after: BatchJob | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> BatchJob:
        """Build a job and its script, without writing or submitting anything.

        `command` is called with the job's folder, and returns what the script runs. With `after`, the job
        starts only when that job has ended, whether it succeeded or not. `jobs` is the length of
        such a chain. With `launch`, a job whose ranks could not start is refused.
        """
        if after:
            # A follow-up job is submitted from a compute node, but needs the first submit host's defaults.
            scheduler = after.scheduler
            host = after.host
            request = replace(request, queue=after.request.queue)
            if not (after.job_id or after.status().job_id):
                raise UsageError(f"{after} has no id, so no job can be made to follow it.")
        else:
            scheduler = batch_scheduler(os.environ)
            host = socket.gethostname()
        site = site_for(host, os.environ)
        name = f"ezpz-{os.urandom(5).hex()}"  # old PBS limits names to 15 characters
        folder = state_home() / "batch" / name
        asked = JobSpec(
            request=request,
            name=name,
            output=str(folder / "scheduler.log"),
            tasks_per_node=ranks_per_node,
            after_job_id=after.job_id if after else None,
            outlives_nodes=bool(launch and launch.spare_nodes),
        )
        specs = fit_to_site(asked, site, scheduler, jobs)
        if launch and not after:
            require_mpi(request, launch, site, os.environ)
        job = cls(folder, scheduler, specs[0].request, title, working_dir(), dict(details or {}), host)
        for spec in specs:
            script = build_script(scheduler, spec, folder, site.setup, job.cwd, command(folder))
            job.drafts.append((spec, script))
        return job

    @classmethod
    def open(cls, folder: Path) -> BatchJob:
        record = read_versioned(folder / _RECORD, "job record", VERSION)
        try:
            for key, expected_type in _RECORD_TYPES.items():
                if not isinstance(record.get(key), expected_type):
                    raise ValueError(f'"{key}" is missing or of the wrong type')
            name = record.pop("scheduler")
            scheduler = scheduler_named(name)
            if scheduler is None:
                raise ValueError(f"there is no scheduler {name!r}")
            request = JobRequest(**record.pop("request"))
            del record["version"]
            return cls(folder, scheduler, request, **record)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The job record {folder / _RECORD} is damaged ({str(error).rstrip('.')}): "
                "correct it, or remove its folder."
            ) from None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def script(self) -> str:
        """The script of a job that was prepared in this process."""
        return self.drafts[0][1]

    @property
    def log(self) -> Path:
        return self.folder / LOG

    @property
    def withdrawn(self) -> bool:
        return os.path.exists(self.folder / WITHDRAWN_MARKER)

    @property
    def given_back(self) -> bool:
        """Whether the job was cancelled only because its kernel no longer needed the nodes."""
        return os.path.exists(self.folder / _GIVEN_BACK_MARKER)

    @property
    def allocation(self) -> Allocation:
        """The job as an Allocation with no hosts, since those are known only inside the job."""
        return Allocation((), self.scheduler.name, self.job_id, variables=tuple(self.variables.items()))

    def __str__(self) -> str:
        return f"{SCHEDULER_NAMES[self.scheduler.name]} job {self.job_id or self.name}"

    def create_folder(self) -> None:
        """Create the job's folder and record, so that a caller can add files before it submits the job."""
        with writing_in(state_folder("batch")):
            self.folder.mkdir(mode=0o700, exist_ok=True)
        self._write_record()

    def submit(self) -> None:
        """Put the job in the queue. If this raises, the job does no work even if the scheduler starts it."""
        self.create_folder()
        program = self.scheduler.batch_command[0]
        try:
            answer = self._offer()
            if self._is_full(answer):
                self._wait_for_room()
                answer = self._offer()
            while self._is_full(answer) and len(self.drafts) > 1:
                del self.drafts[0]
                answer = self._offer()
            # The scheduler may have accepted the job even though the command failed or timed out.
            if self.job_id or self.status().job_id:
                self._write_record()
                return
        except BaseException:
            with contextlib.suppress(UsageError):
                self.cancel()
            raise
        self._withdraw()
        if answer is None:
            raise UsageError(
                f"{program} gave no answer within {SUBMIT_SECONDS:g} s, and the queue shows no job "
                f"{self.name}. If it starts later, it exits at once; `ezpz-nb jobs` lists it."
            )
        output = textwrap.indent((answer.err + answer.out).strip() or "(nothing)", "  ")
        if self.scheduler.is_refusal(answer):
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._is_full(answer):
            raise QueueFull(
                f"{program} refused the job:\n{output}\nYou have as many jobs as that queue allows. Give "
                "another --queue, or wait for one to end. `ezpz-nb jobs` lists those that were submitted "
                "here, and `ezpz-nb cancel ID` ends one."
            )
        raise UsageError(
            f"{program} refused the job:\n{output}\nAdd --dry-run to see the script that it got."
        )

    def _offer(self) -> ProgramOutput | None:
        """Give the scheduler the first of the drafts, and return its answer."""
        spec, script = self.drafts[0]
        self.request = spec.request
        self._write_record()
        write_whole(self.folder / "job.sh", script)
        environ = self.scheduler.submit_environment(without_stale(os.environ, ()), spec)
        if not self.scheduler.passes_environment:
            write_whole(self.folder / ENVIRONMENT, as_exports(environ))
        answer = ask(self.scheduler.batch_command, environ, SUBMIT_SECONDS, script, self.cwd)
        if answer and answer.ok:
            self.job_id, self.variables = self.scheduler.read_submission(answer.out)
        return answer

    def _is_full(self, answer: ProgramOutput | None) -> bool:
        if answer is None or not self.scheduler.is_refusal(answer):
            return False
        return bool(re.search(self.scheduler.too_many_jobs, answer.err))

    def _wait_for_room(self) -> None:
        """Wait until our jobs that have ended, or are being cancelled, have left this job's queue."""
        earlier = [job for job in all_jobs() if job.job_id and job.shares_queue_with(self)]
        leaving = [job for job in earlier[-_RECENT_JOBS:] if job._is_leaving()]
        began = time.monotonic()
        while any(job._is_leaving() for job in leaving):
            waited = time.monotonic() - began
            if waited > _LEAVING_SECONDS:
                break
            time.sleep(0.2 + waited / 10)

    def _is_leaving(self) -> bool:
        status = self.status()
        if status.running:
            return self.withdrawn
        is_forgotten = (self.folder / _FORGOTTEN_MARKER).exists()
        return status.state in self.scheduler.leaving_states and not is_forgotten

    def shares_queue_with(self, other: BatchJob) -> bool:
        """Whether the two jobs count against the same limit, as far as their requests show."""
        ours, theirs = self.request, other.request
        has_same_names = (ours.queue, ours.account) == (theirs.queue, theirs.account)
        return has_same_names and ours.scheduler_args == theirs.scheduler_args

    def status(self) -> JobStatus:
        """Ask the scheduler for the job's status. `running` is None if the scheduler does not answer."""
        stored = None
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = JobStatus(**json.loads((self.folder / _FINAL_STATUS).read_text()))
        if stored and (self.folder / _FORGOTTEN_MARKER).exists():
            return stored
        status = self.scheduler.look_up(self.name, {**os.environ, **self.variables})
        self.job_id = self.job_id or status.job_id
        is_listed = bool(status.job_id)
        is_gone = status.finished and not is_listed
        if stored and is_listed:
            status = replace(status, cause=status.cause or stored.cause)
        elif stored and is_gone:
            status = replace(stored, running=False, end_time=None, cause=stored.cause or status.cause)
        elif stored:  # the scheduler does not answer
            return stored
        # Two clusters may share a home folder, and neither's scheduler lists the other's jobs. So a job
        # that is not listed is known to have finished only on the host that submitted it.
        is_reliable = is_listed or self.host == socket.gethostname()
        if (status.finished or status.cause) and self.job_id and is_reliable:
            # Store the status, because the scheduler soon forgets why the job ended.
            with contextlib.suppress(UsageError, OSError):
                write_whole(self.folder / _FINAL_STATUS, json.dumps(asdict(status)))
                if is_gone:
                    (self.folder / _FORGOTTEN_MARKER).touch()
        return status

    def cancel(self, given_back: bool = False) -> None:
        with contextlib.suppress(OSError):
            if given_back and not self.withdrawn:
                (self.folder / _GIVEN_BACK_MARKER).touch()
            self._withdraw()
        status = self.status()
        if status.finished:
            return
        program = self.scheduler.cancel_command
        environ = {**os.environ, **self.variables}
        answer = None
        if status.job_id:  # not self.job_id, which the scheduler may have given to another job since
            answer = ask([program, status.job_id], self.scheduler.without_filters(environ), SUBMIT_SECONDS)
        if not (answer and answer.ok) and not self.status().finished:
            why = (answer.err + answer.out).strip() if answer else "the scheduler does not answer"
            remedy = f"run {program} {self.job_id}" if self.job_id else "look for it in the queue"
            raise UsageError(f"{self} could not be cancelled ({why}): {remedy}.")

    def _withdraw(self) -> None:
        """Make the job's script exit at once if the job ever starts."""
        (self.folder / WITHDRAWN_MARKER).touch()
        (self.folder / ENVIRONMENT).unlink(missing_ok=True)

    def _write_record(self) -> None:
        record = {**vars(self), "scheduler": self.scheduler.name, "request": asdict(self.request)}
        del record["folder"], record["drafts"]
        write_whole(self.folder / _RECORD, json.dumps({"version": VERSION, **record}, indent=1))


def all_jobs(on_error: Callable[[UsageError], object] = lambda _: None) -> list[BatchJob]:
    """Return the submitted jobs, oldest first. An unreadable record's error goes to `on_error`."""
    jobs = []
    for path in (state_home() / "batch").glob(f"*/{_RECORD}"):
        try:
            jobs.append(BatchJob.open(path.parent))
        except UsageError as error:
            on_error(error)
    return sorted(jobs, key=lambda job: job.submitted_at)
