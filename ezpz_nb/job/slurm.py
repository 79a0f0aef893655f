"""Slurm: the job's nodes, what it holds on each, and its state."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

from ezpz_nb.job.allocation import Allocation, JobStatus
from ezpz_nb.job.hostlist import expand_counts, expand_hostlist
from ezpz_nb.job.tools import ask, parse_duration
from ezpz_nb.protocol.errors import UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch, extern and interactive steps keep the job's own task counts
_LIVE_STATES = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING")


def find(environ: Mapping[str, str]) -> Allocation | None:
    job_id = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")
    nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    source = "SLURM_JOB_NODELIST"
    if job_id and not nodelist:  # an ssh session adopted into a job has the id alone
        answer = ask(["squeue", "--noheader", f"--jobs={job_id}", "--format=%N"], _query(environ))
        if not (answer and answer.ok and answer.out.strip()):
            raise UsageError(
                f"SLURM_JOB_ID is {job_id}, but squeue lists no nodes for it: unset it, or give --hosts."
            )
        nodelist, source = answer.out, "squeue"
    hosts = tuple(dict.fromkeys(expand_hostlist(nodelist or "")))
    if not hosts:
        return None

    def per_host(name: str) -> tuple[int, ...]:
        counts = expand_counts(environ[name]) if environ.get(name) else ()
        return counts if len(counts) == len(hosts) else ()

    # Without a request for tasks, Slurm fills SLURM_TASKS_PER_NODE with the numbers of CPUs.
    asked = "SLURM_NTASKS" in environ or "SLURM_NTASKS_PER_NODE" in environ
    step = environ.get("SLURM_STEP_ID", "")
    in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return Allocation(
        hosts,
        "slurm",
        job_id,
        source,
        slots=per_host("SLURM_TASKS_PER_NODE") if asked and not in_step else (),
        cpus=per_host("SLURM_JOB_CPUS_PER_NODE"),
        in_step=in_step,
    )


def count_gpus(allocation: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
    """Return the job's GPUs on each host. The controller is asked first, since a step may see fewer."""
    answer = None
    if allocation.job_id:
        answer = ask(["scontrol", "--details", "show", "job", allocation.job_id], _query(environ))
    counts = parse_job_gpus(answer.out) if answer and answer.ok else {}
    if counts:
        return tuple(counts.get(host, 0) for host in allocation.hosts) if any(counts.values()) else ()
    for name in ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"):
        count = sum(int(number) for number in re.findall(r"(?:^|[:,])([0-9]+)(?=,|$)", environ.get(name, "")))
        if count:
            return (count,) * len(allocation.hosts)
    return ()


def parse_job_gpus(details: str) -> dict[str, int]:
    counts = {}
    for nodes, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.*?GRES=(\S*)", details, re.MULTILINE):
        entries = re.sub(r"\(CNT:([0-9]+)\)", r":\1", gres)
        entries = re.sub(r"\([^)]*\)", "", entries)
        count = sum(int(number) for number in re.findall(r"(?:^|,)gpu(?::[^:,]+)?:([0-9]+)(?=,|$)", entries))
        counts.update(dict.fromkeys(expand_hostlist(nodes), count))
    return counts


def status(job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
    answer = None
    if job_id:
        argv = ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T %L"]
        answer = ask(argv, _query(environ))
    if answer and "Invalid job id" in answer.err:
        return JobStatus(running=False)
    if answer and answer.ok:
        state, _, left = answer.out.strip().partition("\n")[0].partition(" ")
        seconds = parse_duration(left) if state in _LIVE_STATES else None
        return JobStatus(state in _LIVE_STATES, None if seconds is None else time.time() + seconds)
    end = environ.get("SLURM_JOB_END_TIME", "")
    return JobStatus(end_time=float(end) if end.isdecimal() and int(end) else None)


def pmi_plugins(srun: str, environ: Mapping[str, str]) -> set[str]:
    answer = ask([srun, "--mpi=list"], environ)
    if not (answer and answer.ok):
        return set()
    return set(re.findall(r"\b(?:pmi2|pmix|cray_shasta)\b", answer.out + answer.err))


def _query(environ: Mapping[str, str]) -> dict[str, str]:
    # A user's SQUEUE_PARTITION or SQUEUE_USERS would hide the job.
    return {name: value for name, value in environ.items() if not name.startswith("SQUEUE_")}
