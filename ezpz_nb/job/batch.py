"""The batch jobs that ezpz_nb submits. Each has a private folder and a random job name.

Jobs are looked up by name, because a scheduler may reuse an id, and because the name is known even when the
submit command never printed an id.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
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
from ezpz_nb.job.machines import Machine, machine_for
from ezpz_nb.job.schedulers import batch_scheduler, scheduler_named
from ezpz_nb.job.schedulers.base import BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.request import JobRequest, split_flags
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.programs import ask
from ezpz_nb.system.state_dir import read_versioned, state_folder, state_home, write_whole, writing_in

VERSION = 1
SUBMIT_SECONDS = 120.0

# The files in a job's folder:
_RECORD = "job.json"
_ENVIRONMENT = "environment.sh"
_FINAL_STATUS = "ended.json"  # the last status that the scheduler gave for the finished job
_FORGOTTEN_MARKER = "forgotten"  # the scheduler no longer lists the job
_WITHDRAWN_MARKER = "withdrawn"  # the job's script exits at once if it finds this
_GIVEN_BACK_MARKER = "given-back"
_SET_BY_BASH = ("_", "BASHOPTS", "EUID", "HOSTNAME", "OLDPWD", "PPID", "PWD", "SHELLOPTS", "SHLVL", "UID")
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
    script: str = ""

    @classmethod
    def prepare(
        cls,
        request: JobRequest,
        command: Callable[[Path], Sequence[str]],
        *,
        title: str,
        ranks_per_node: int | None = None,
        after: BatchJob | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> BatchJob:
        """Build a job and its script, without writing or submitting anything.

        `command` is called with the job's folder, and returns what the script runs. With `after`, the job
        starts only when that job has ended, whether it succeeded or not.
        """
        if after:
            # A follow-up job is submitted from a compute node, but needs the first submit host's defaults.
            scheduler = after.scheduler
            host = after.host
        else:
            scheduler = batch_scheduler(os.environ)
            host = socket.gethostname()
        site = machine_for(host) or Machine("")
        site = machine_for(host) or Machine("")
        request = replace(
            request,
            account=request.account or site.account,
            queue=request.queue or site.queue,
            gpus_per_node=request.gpus_per_node or site.gpus_per_node or None,
        )
        folder = (
            state_home() / "batch" / f"ezpz-{os.urandom(5).hex()}"
        )  # old PBS limits names to 15 characters
        job = cls(folder, scheduler, request, title, working_dir(), dict(details or {}), host)
        where = f"A directive of {site.name} in machines.json"
        site_flags = [
            split_flags(line.strip().removeprefix(scheduler.directive), where) for line in site.directives
        ]
        if after and not (after.job_id or after.status().job_id):
            raise UsageError(f"{after} has no id, so no job can be made to follow it.")
        spec = JobSpec(
            request=request,
            name=job.name,
            output=str(folder / "scheduler.log"),
            tasks_per_node=ranks_per_node or request.gpus_per_node,
            after_job_id=after.job_id if after else None,
            site_flags=site_flags,
        )
        job.script = job._build_script(spec, site.setup, command(folder))
        return job

    def _build_script(self, spec: JobSpec, setup: Sequence[str], command: Sequence[str]) -> str:
        lines = [
            "#!/bin/bash",
            *self.scheduler.directives(spec),
            "",
            f"[ -e {shlex.quote(str(self.folder / _WITHDRAWN_MARKER))} ] && exit 0",
            f"exec >>{shlex.quote(str(self.log))} 2>&1",
        ]
        if not self.scheduler.passes_environment:
            environment = shlex.quote(str(self.folder / _ENVIRONMENT))
            lines += [f"source {environment}", f"/bin/rm -f {environment}"]
        lines += [*setup, f"cd {shlex.quote(self.cwd)} || exit 1", f"exec {shlex.join(command)}"]
        return "\n".join(lines) + "\n"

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
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def withdrawn(self) -> bool:
        return os.path.exists(self.folder / _WITHDRAWN_MARKER)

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
        write_whole(self.folder / "job.sh", self.script)
        program = self.scheduler.batch_command[0]
        environ = self.scheduler.submit_environment(without_stale(os.environ, ()), self.request)
        if not self.scheduler.passes_environment:
            write_whole(self.folder / _ENVIRONMENT, _as_exports(environ))
        try:
            answer = ask(self.scheduler.batch_command, environ, SUBMIT_SECONDS, self.script, self.cwd)
            if answer and answer.ok:
                self.job_id, self.variables = self.scheduler.read_submission(answer.out)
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
        raise UsageError(
            f"{program} refused the job:\n{output}\nAdd --dry-run to see the script that it got."
        )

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
        # Two clusters may share a home folder, and neither's scheduler lists the other's jobs. So a job
        # that is not listed is known to have finished only on the host that submitted it.
        is_reliable = is_listed or self.host == socket.gethostname()
        if status.finished and self.job_id and is_reliable:
            # Store the status, because the scheduler soon forgets why the job ended.
            with contextlib.suppress(UsageError, OSError):
                if is_listed or not stored:
                    write_whole(self.folder / _FINAL_STATUS, json.dumps(asdict(status)))
                if not is_listed:
                    (self.folder / _FORGOTTEN_MARKER).touch()
        return stored if stored and not is_listed else status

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
        (self.folder / _WITHDRAWN_MARKER).touch()
        (self.folder / _ENVIRONMENT).unlink(missing_ok=True)

    def _write_record(self) -> None:
        record = {**vars(self), "scheduler": self.scheduler.name, "request": asdict(self.request)}
        del record["folder"], record["script"]
        write_whole(self.folder / _RECORD, json.dumps({"version": VERSION, **record}, indent=1))


def _as_exports(environ: Mapping[str, str]) -> str:
    """Return a script that gives bash this environment, with exported functions such as `module`."""
    lines = []
    for name, value in environ.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w.:-]+)%%", name):
            lines.append(f"eval {shlex.quote(f'{function[1]} {value}')} && export -f {function[1]}\n")
        elif name.isascii() and name.isidentifier() and name not in _SET_BY_BASH:
            lines.append(f"export {name}={shlex.quote(value)}\n")
    return "".join(lines)


def all_jobs(on_error: Callable[[UsageError], object] = lambda _: None) -> list[BatchJob]:
    """Return the submitted jobs, oldest first. An unreadable record's error goes to `on_error`."""
    jobs = []
    for path in (state_home() / "batch").glob(f"*/{_RECORD}"):
        try:
            jobs.append(BatchJob.open(path.parent))
        except UsageError as error:
            on_error(error)
    return sorted(jobs, key=lambda job: job.submitted_at)
