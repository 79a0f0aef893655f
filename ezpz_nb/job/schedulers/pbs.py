"""PBS. A job's hosts come from its nodefile, or from `qstat` where there is none."""

from __future__ import annotations

import getpass
import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import OUT_OF_MEMORY, TIME_LIMIT, Allocation, JobStatus
from ezpz_nb.job.hosts.hostlist import same_host
from ezpz_nb.job.schedulers.base import QUEUE_SECONDS, BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.options import Option, merge_settings
from ezpz_nb.job.schedulers.qstat import QstatJob, qstat
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ask

_WAITING_STATES = {**dict.fromkeys("QHWT", "pending"), **dict.fromkeys("SU", "suspended")}
# Other PBS_ variables, such as PBS_DEFAULT, tell its commands where the server is.
_SET_FOR_THE_JOB = re.compile(
    r"PBS_(O_\w+|JOB\w+|NODE\w+|ARRAY_\w+|ENVIRONMENT|MOMPORT|QUEUE|TASKNUM|ACCOUNT)"
    r"|CUDA_VISIBLE_DEVICES|ENVIRONMENT|NCPUS|TMPDIR"
)
# One resource in the value of -l. Commas divide them, except in quotes and in the value of preempt_targets.
_RESOURCE = re.compile(r"\s*(preempt_targets=.*|(?:'[^']*'|[^,])+)")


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
    account_option = "-A"
    queue_option = "-q"
    size_options = ("-l select", "-l walltime")
    # Limits on resources, or on jobs in the state Q, have similar messages that go on after these words.
    too_many_jobs = r"(?m)would exceed .* per-\w+ limit$|Maximum number of jobs (for \w+ \S+ )?already in"
    leaving_states = ("E",)
    passes_environment = False  # qsub -V would, but qstat then shows it to every user

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        job_id = environ.get(self.job_id_variable)
        if not job_id or os.path.exists(environ.get(self.nodefile_variable, "")):
            return super().find_job(environ)
        job = _matching(qstat([job_id], environ) or [], job_id)
        if job is None or job.state != "R" or not job.hosts:
            raise UsageError(
                f"PBS job {job_id} has no nodefile here, and qstat does not show it running: "
                "give --hostfile, or unset PBS_JOBID and PBS_NODEFILE if it has finished."
            )
        return Allocation(job.hosts, self.name, job_id, "qstat")

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        jobs = qstat([job_id], environ) if job_id else None
        if jobs is None:
            return JobStatus()
        if job := _matching(jobs, str(job_id)):
            return _status(job)
        return _status_from_history([str(job_id)], environ)

    def imposed_variables(self, environ: Mapping[str, str]) -> tuple[str, ...]:
        """PBS sets OMP_NUM_THREADS and NCPUS to the CPUs of a whole chunk, which all its ranks share."""
        threads = environ.get("OMP_NUM_THREADS")
        if not threads or threads != environ.get("NCPUS") or not self.in_job(environ):
            return ()
        job_id = environ.get(self.job_id_variable)
        job = _matching(qstat([job_id], environ) or [], job_id) if job_id else None
        return () if job and "ompthreads=" in job.select else ("OMP_NUM_THREADS",)

    def read_option(self, words: tuple[str, ...]) -> list[Option]:
        if words == ("-V",):  # it would show the environment to every user, and the job gets that anyway
            return []
        flag = words[0][:2]
        value = " ".join([words[0][2:], *words[1:]]).strip()
        if flag == "-l" and value:
            return [_resource(text.strip()) for text in _RESOURCE.findall(value)]
        return [Option(f"-W {value.partition('=')[0]}" if flag == "-W" else flag, value, words)]

    def combine(self, earlier: Option, later: Option) -> Option:
        """Merge the resources of two chunks. A `select` of several kinds of chunks is taken as it is."""
        if later.name != "-l select" or "+" in earlier.value + later.value:
            return later
        return _resource(f"select={merge_settings(earlier.value, later.value)}")

    def default_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        if spec.counts_gpus:
            return []
        is_exclusive = not (spec.request.gpus_per_node or spec.whole_nodes)
        flags = [["-l", "place=scatter:excl" if is_exclusive else "place=scatter"]]
        if spec.tasks_per_node:
            cpus = "" if spec.whole_nodes else f"ncpus={spec.cpus_per_node}:"
            flags.append(["-l", f"select={cpus}mpiprocs={spec.tasks_per_node}"])
        return flags

    def requested_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        request = spec.request
        select = str(request.nodes)
        if request.gpus_per_node and spec.counts_gpus:
            select = str(request.gpus_per_node)
        elif request.gpus_per_node and not spec.whole_nodes:
            select += f":ngpus={request.gpus_per_node}"
        return [["-l", f"select={select}"], ["-l", f"walltime={request.walltime}"]]

    def required_flags(self, spec: JobSpec) -> list[list[str]]:
        flags = [["-N", spec.name], ["-o", spec.output], ["-j", "oe"], ["-S", "/bin/bash"], ["-r", "n"]]
        if spec.after_job_id:
            flags.append(["-W", f"depend=afterany:{spec.after_job_id}"])
        return flags

    def submit_environment(self, environ: Mapping[str, str], spec: JobSpec) -> dict[str, str]:
        imposed = self.imposed_variables(environ)
        return {
            name: value
            for name, value in environ.items()
            if not _SET_FOR_THE_JOB.fullmatch(name) and name not in imposed
        }

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        ids = re.findall(r"(?m)^([0-9]+(?:\.\S+)?)\s*$", output)
        job_id = ids[-1] if ids else None
        return job_id, {}

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        ids = _select(name, environ)
        jobs = qstat(ids, environ) if ids else []
        if ids is None or jobs is None:
            return JobStatus()
        if not jobs:
            return _status_from_history(ids or _select(name, environ, "-x") or [], environ)
        job = jobs[0]
        status = replace(_status(job), job_id=job.id, state=job.state)
        if not status.waiting:
            return status
        return replace(
            status,
            reason=job.comment,
            start_time=job.estimated_start,
            exceeds_limits=(job.comment or "").startswith("Can Never Run"),
        )

    def cause_in_log(self, text: str) -> str | None:
        exceeded = re.search(r"=>> PBS: job killed: (walltime|v?mem) ", text)
        if not exceeded:
            return None
        return TIME_LIMIT if exceeded[1] == "walltime" else OUT_OF_MEMORY


def _resource(text: str) -> Option:
    name, _, value = text.partition("=")
    return Option(f"-l {name.strip()}", value.strip(), ("-l", text))


def _select(name: str, environ: Mapping[str, str], *flags: str) -> list[str] | None:
    """Return the ids of this user's jobs of that name, or None if the server does not answer."""
    selected = ask(["qselect", "-u", getpass.getuser(), "-N", name, *flags], environ, QUEUE_SECONDS)
    return selected.out.split() if selected and selected.ok else None


def _status(job: QstatJob) -> JobStatus:
    if job.state != "R":
        return JobStatus(running=False, waiting=_WAITING_STATES.get(job.state), cause=job.cause)
    end_time = None if job.seconds_left is None else time.time() + job.seconds_left
    return JobStatus(running=True, end_time=end_time, cause=job.cause)


def _status_from_history(ids: Sequence[str], environ: Mapping[str, str]) -> JobStatus:
    """Return the status of a job that has left the queue."""
    jobs = qstat(ids, environ, finished=True) if ids else None
    job = _matching(jobs, ids[0]) if jobs else None
    return JobStatus(running=False, cause=job.cause if job else None)


def running_jobs(environ: Mapping[str, str]) -> list[QstatJob]:
    """Return this user's running jobs."""
    user = getpass.getuser()
    selected = ask(["qselect", "-u", user, "-s", "R"], environ)  # `qstat -u` mixes plain text into JSON
    if selected and selected.ok:
        ids = selected.out.split()
        jobs = qstat(ids, environ) if ids else []
    else:
        jobs = qstat([], environ)  # lists every user's jobs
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
