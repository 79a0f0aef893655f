"""Slurm: the job's nodes, what it holds on each, and its state."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostlist import expand_counts, expand_hostlist
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ask, parse_duration

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch, extern and interactive steps keep the job's own task counts
_LIVE_STATES = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING")
_WAITING_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"), "pending"),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), "suspended"),
}
_CAUSES = {
    "CANCELLED": "it was cancelled",
    "TIMEOUT": "it reached its time limit",
    "PREEMPTED": "it was preempted",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
}


def find(environ: Mapping[str, str]) -> Allocation | None:
    job_id = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")
    if len(parts(environ)) > 1:
        return _find_heterogeneous(environ)
    nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    source = "SLURM_JOB_NODELIST"
    if job_id and not nodelist:  # an ssh session adopted into a job has the id alone
        answer = ask(["squeue", "--noheader", f"--jobs={job_id}", "--format=%N"], _query(environ))
        if not (answer and answer.ok and answer.out.strip()):
            if (state := status(job_id, environ)).waiting:
                raise UsageError(f"Slurm job {job_id} {state}, and has no nodes yet: wait until it runs.")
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


def parts(environ: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Return the hosts of each part of a heterogeneous job; nothing for any other job."""
    found: list[tuple[str, ...]] = []
    while nodelist := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(found)}"):
        found.append(tuple(expand_hostlist(nodelist)))
    return found


def _find_heterogeneous(environ: Mapping[str, str]) -> Allocation:
    """Each part has the variables of a job, with a suffix. A host in several parts counts in its first."""
    found = []
    for index in range(len(parts(environ))):
        suffix = f"_HET_GROUP_{index}"
        own = {name.removesuffix(suffix): value for name, value in environ.items() if name.endswith(suffix)}
        found.append(find({"SLURM_STEP_ID": environ.get("SLURM_STEP_ID", ""), **own}))
    each = [part for part in found if part]
    hosts = tuple(dict.fromkeys(host for part in each for host in part.hosts))

    def joined(counts: list[tuple[int, ...]]) -> tuple[int, ...]:
        by_host = dict(reversed([pair for part, own in zip(each, counts) for pair in zip(part.hosts, own)]))
        return tuple(by_host[host] for host in hosts) if all(counts) else ()

    return replace(
        each[0],
        hosts=hosts,
        job_id=each[0].job_id or environ.get("SLURM_JOB_ID"),
        source="SLURM_JOB_NODELIST_HET_GROUP_*",
        slots=joined([part.slots for part in each]),
        cpus=joined([part.cpus for part in each]),
    )


def tasks_per_node(allocation: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
    """Return the job's --ntasks-per-node for each host. The caller's step may have changed the variable."""
    details = _details(allocation, environ)
    asked = {
        host: int(count)
        for nodes, count in re.findall(r"(?s)\sNodeList=(\S+).*?NtasksPerN:B:S:C=([0-9]+)", details)
        for host in expand_hostlist(nodes)
    }
    variable = "" if details else environ.get("SLURM_NTASKS_PER_NODE", "")
    counts = tuple(asked.get(host, int(variable) if variable.isdecimal() else 0) for host in allocation.hosts)
    return counts if all(counts) else ()


def _details(allocation: Allocation, environ: Mapping[str, str]) -> str:
    argv = ["scontrol", "--details", "show", "job", str(allocation.job_id)]
    answer = ask(argv, _query(environ)) if allocation.job_id else None
    return answer.out if answer and answer.ok else ""


def count_gpus(allocation: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
    """Return the job's GPUs on each host. The controller is asked first, since a step may see fewer."""
    counts = parse_job_gpus(_details(allocation, environ))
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
        end_time = None if seconds is None else time.time() + seconds
        return JobStatus(state in _LIVE_STATES, end_time, _WAITING_STATES.get(state), _CAUSES.get(state))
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
