"""The schedulers behind one pair of questions: which job is this, and how long has it left?"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import parse_hosts, read_hostfile
from ezpz_nb.job.schedulers import pbs, slurm
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ask


def find_job(environ: Mapping[str, str]) -> Allocation | None:
    """Return the job that the scheduler's variables describe."""
    for find in (slurm.find, pbs.find, _find_cobalt, _find_lsf):
        if allocation := find(environ):
            return allocation
    return None


def job_status(allocation: Allocation, environ: Mapping[str, str]) -> JobStatus:
    if allocation.scheduler is None:
        return JobStatus()
    status = {"slurm": slurm.status, "pbs": pbs.status, "cobalt": _cobalt_status, "lsf": _lsf_status}
    return status[allocation.scheduler](allocation.job_id, {**environ, **dict(allocation.variables)})


def require_running(allocation: Allocation, environ: Mapping[str, str]) -> None:
    """A launcher would wait for minutes on a job that does not run."""
    # PBS deletes the nodefile with the job, and its qstat may ask another server than the job's.
    if allocation.source != "PBS_NODEFILE" and (status := job_status(allocation, environ)).running is False:
        remedy = "wait until it runs" if status.waiting else "get a new job, and start from inside it"
        raise UsageError(f"{allocation} {status}: {remedy}.")


def job_end_time(allocation: Allocation) -> float | None:
    """Return when the job will end, as Unix time. It may take the scheduler some seconds to say."""
    return job_status(allocation, os.environ).end_time


def _find_cobalt(environ: Mapping[str, str]) -> Allocation | None:
    if not environ.get("COBALT_NODEFILE"):
        return None
    hosts = read_hostfile(environ["COBALT_NODEFILE"])
    return Allocation(hosts.names, "cobalt", environ.get("COBALT_JOBID"), "COBALT_NODEFILE", hosts.slots)


def _cobalt_status(job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
    end = environ.get("COBALT_ENDTIME", "")
    return JobStatus(end_time=float(end) if end.isdecimal() else None)


def _find_lsf(environ: Mapping[str, str]) -> Allocation | None:
    if words := environ.get("LSB_MCPU_HOSTS", "").split():
        if len(words) % 2:
            raise UsageError("LSB_MCPU_HOSTS does not hold pairs of host and count: give --hosts instead.")
        source = "LSB_MCPU_HOSTS"
        hosts = parse_hosts(",".join(f"{host}:{count}" for host, count in zip(words[::2], words[1::2])))
    elif environ.get("LSB_DJOB_HOSTFILE"):
        source, hosts = "LSB_DJOB_HOSTFILE", read_hostfile(environ["LSB_DJOB_HOSTFILE"])
    elif environ.get("LSB_HOSTS", "").strip():
        source, hosts = "LSB_HOSTS", parse_hosts(environ["LSB_HOSTS"])
    else:
        return None
    # Where IBM's CSM allocates whole nodes, the list starts with a launch node that runs no ranks.
    first = 1 if "CSM_ALLOCATION_ID" in environ and len(hosts.names) > 1 else 0
    return Allocation(hosts.names[first:], "lsf", environ.get("LSB_JOBID"), source, cpus=hosts.slots[first:])


def _lsf_status(job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
    answer = ask(["bjobs", "-noheader", "-o", "stat time_left", job_id], environ) if job_id else None
    if answer and "is not found" in answer.err + answer.out:
        return JobStatus(running=False)
    if not (answer and answer.ok and answer.out.split()):
        return JobStatus()
    left = re.search(r"([0-9]+):([0-9]+)", answer.out)  # hours and minutes
    end = time.time() + int(left[1]) * 3600 + int(left[2]) * 60 if left else None
    state = answer.out.split()[0]
    waiting = (
        "pending" if state in ("PEND", "PSUSP", "WAIT", "PROV") else "suspended" if "SUSP" in state else None
    )
    return JobStatus(state == "RUN", end, waiting)
