"""PBS. A job's hosts come from its nodefile, or from `qstat` where there is none."""

from __future__ import annotations

import getpass
import json
import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import parse_hosts
from ezpz_nb.job.hosts.hostlist import same_host
from ezpz_nb.job.schedulers.base import QUEUE_SECONDS, BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ask, parse_duration

_WAITING_STATES = {**dict.fromkeys("QHWT", "pending"), **dict.fromkeys("SU", "suspended")}
# Other PBS_ variables, such as PBS_DEFAULT, tell its commands where the server is.
_SET_FOR_THE_JOB = re.compile(
    r"PBS_(O_\w+|JOB\w+|NODE\w+|ARRAY_\w+|ENVIRONMENT|MOMPORT|QUEUE|TASKNUM|ACCOUNT)"
    r"|CUDA_VISIBLE_DEVICES|ENVIRONMENT|NCPUS|OMP_NUM_THREADS|TMPDIR"
)


@dataclass(frozen=True)
class QstatJob:
    """One record of `qstat -f`."""

    id: str
    state: str
    owner: str
    hosts: tuple[str, ...]
    seconds_left: int | None
    comment: str | None = None
    estimated_start: str | None = None


class Pbs(BatchScheduler):
    name = "pbs"
    interactive_command = "qsub"
    job_id_variable = "PBS_JOBID"
    nodefile_variable = "PBS_NODEFILE"
    variable_prefixes = ("PBS_",)
    nodefile_proves_running = True  # and it is more reliable than qstat, which may ask another server
    batch_command = ("qsub",)
    cancel_command = "qdel"
    directive = "#PBS"
    passes_environment = False  # qsub -V would, but qstat then shows it to every user

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        job_id = environ.get(self.job_id_variable)
        if not job_id or os.path.exists(environ.get(self.nodefile_variable, "")):
            return super().find_job(environ)
        job = _matching(_qstat([job_id], environ) or [], job_id)
        if job is None or job.state != "R" or not job.hosts:
            raise UsageError(
                f"PBS job {job_id} has no nodefile here, and qstat does not show it running: "
                "give --hostfile, or unset PBS_JOBID and PBS_NODEFILE if it has finished."
            )
        return Allocation(job.hosts, self.name, job_id, "qstat")

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        jobs = _qstat([job_id], environ) if job_id else None
        if jobs is None:
            return JobStatus()
        return _status(_matching(jobs, str(job_id)))

    def resource_flags(self, spec: JobSpec) -> list[list[str]]:
        request = spec.request
        select = str(request.nodes)
        if request.gpus_per_node:
            select += f":ngpus={request.gpus_per_node}"
        if spec.tasks_per_node:
            select += f":ncpus={spec.tasks_per_node}:mpiprocs={spec.tasks_per_node}"
        resources = {
            "select": select,
            "place": "scatter" if request.gpus_per_node else "scatter:excl",
            "walltime": request.walltime,
        }
        flags = []
        for name, value in resources.items():
            if not spec.has_flag(f"(-l)?{name}="):
                flags.append(["-l", f"{name}={value}"])
        if request.account:
            flags.append(["-A", request.account])
        if request.queue:
            flags.append(["-q", request.queue])
        return flags

    def required_flags(self, spec: JobSpec) -> list[list[str]]:
        flags = [["-N", spec.name], ["-o", spec.output], ["-j", "oe"], ["-S", "/bin/bash"], ["-r", "n"]]
        if spec.after_job_id:
            flags.append(["-W", f"depend=afterany:{spec.after_job_id}"])
        return flags

    def submit_environment(self, environ: Mapping[str, str], request: JobRequest) -> dict[str, str]:
        return {name: value for name, value in environ.items() if not _SET_FOR_THE_JOB.fullmatch(name)}

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        ids = re.findall(r"(?m)^([0-9]+(?:\.\S+)?)\s*$", output)
        job_id = ids[-1] if ids else None
        return job_id, {}

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        selected = ask(["qselect", "-u", getpass.getuser(), "-N", name], environ, QUEUE_SECONDS)
        if not selected or not selected.ok:
            return JobStatus()
        ids = selected.out.split()
        jobs = _qstat(ids, environ) if ids else []
        if jobs is None:
            return JobStatus()
        if not jobs:
            return JobStatus(running=False)
        job = jobs[0]
        status = replace(_status(job), job_id=job.id, state=job.state)
        if not status.waiting:
            return status
        return replace(status, reason=job.comment, start_time=job.estimated_start)


def _status(job: QstatJob | None) -> JobStatus:
    if job is None:
        return JobStatus(running=False)
    if job.state != "R":
        return JobStatus(running=False, waiting=_WAITING_STATES.get(job.state))
    end_time = None if job.seconds_left is None else time.time() + job.seconds_left
    return JobStatus(running=True, end_time=end_time)


def running_jobs(environ: Mapping[str, str]) -> list[QstatJob]:
    """Return this user's running jobs."""
    user = getpass.getuser()
    selected = ask(["qselect", "-u", user, "-s", "R"], environ)  # `qstat -u` mixes plain text into JSON
    if selected and selected.ok:
        ids = selected.out.split()
        jobs = _qstat(ids, environ) if ids else []
    else:
        jobs = _qstat([], environ)  # lists every user's jobs
    if jobs is None:
        raise UsageError("qstat is missing, slow or unreadable here: set PBS_NODEFILE, or give a hostfile.")
    return [job for job in jobs if job.state == "R" and job.owner == user]


def job_on_this_host(environ: Mapping[str, str]) -> QstatJob:
    here = socket.gethostname()
    jobs = [job for job in running_jobs(environ) if any(same_host(here, host) for host in job.hosts)]
    if len(jobs) == 1:
        return jobs[0]
    found = f"Jobs {', '.join(job.id for job in jobs)} all hold" if jobs else "No running job of yours holds"
    raise UsageError(f"{found} {here}: set PBS_JOBID to the job that you mean.")


def job_number(job_id: str) -> int:
    digits = job_id.partition(".")[0].partition("[")[0]
    if not digits.isdecimal():
        raise UsageError(f"The PBS job id {job_id!r} does not start with a number: check PBS_JOBID.")
    return int(digits)


def _matching(jobs: Sequence[QstatJob], job_id: str) -> QstatJob | None:
    return next((job for job in jobs if job.id.partition(".")[0] == job_id.partition(".")[0]), None)


def _qstat(ids: Sequence[str], environ: Mapping[str, str]) -> list[QstatJob] | None:
    """Return these jobs, or all jobs if `ids` is empty. Return None if qstat gives no usable answer."""
    # Some versions have no JSON, and others break it on a quote or backslash in the job's environment.
    for flags, parse in ((["-F", "json"], _parse_json), ([], _parse_text)):
        answer = ask(["qstat", "-f", *flags, *ids], environ)
        if answer is None:
            return None
        records = parse(answer.out)
        if records:
            return [_job(job_id, record) for job_id, record in records.items()]
        is_gone = re.search("Unknown Job Id|Job has finished", answer.err, re.IGNORECASE)
        if is_gone or (answer.ok and records is not None):
            return []
    return None


def _parse_json(text: str) -> dict[str, dict[str, Any]] | None:
    try:
        jobs = json.loads(text, strict=False).get("Jobs", {})
        return {job_id: _flatten(record) for job_id, record in jobs.items()}
    except (ValueError, AttributeError):
        return None


def _flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(record)
    for group in ("Resource_List", "resources_used", "estimated"):
        flat.update({f"{group}.{name}": value for name, value in record.get(group, {}).items()})
    return flat


def _parse_text(text: str) -> dict[str, dict[str, Any]] | None:
    unwrapped = re.sub(r"\r?\n\t", "", text)  # qstat continues a long value on a line that starts with a tab
    _, *blocks = re.split(r"^Job Id:\s*", unwrapped, flags=re.MULTILINE)
    records = {
        block.split()[0]: dict(re.findall(r"^ +(\S+) = (.*?)\r?$", block, re.MULTILINE))
        for block in blocks
        if block.strip()
    }
    return records if records or not text.strip() else None


def _job(job_id: str, record: Mapping[str, Any]) -> QstatJob:
    chunks = [re.split("[/:]", chunk)[0] for chunk in str(record.get("exec_host", "")).split("+") if chunk]
    limit = parse_duration(record.get("Resource_List.walltime"))
    used = parse_duration(record.get("resources_used.walltime")) or 0
    return QstatJob(
        id=job_id,
        state=str(record.get("job_state", "")),
        owner=str(record.get("Job_Owner", "")).partition("@")[0],
        hosts=parse_hosts(",".join(dict.fromkeys(chunks))).names if chunks else (),
        seconds_left=None if limit is None else max(0, limit - used),
        comment=record.get("comment"),
        estimated_start=record.get("estimated.start_time"),
    )
