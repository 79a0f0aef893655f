"""Batch schedulers: one file for each, behind the interface in `base`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.schedulers.base import BatchScheduler
from ezpz_nb.job.schedulers.cobalt import Cobalt
from ezpz_nb.job.schedulers.lsf import Lsf
from ezpz_nb.job.schedulers.pbs import Pbs
from ezpz_nb.job.schedulers.slurm import Slurm
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import which

SCHEDULERS = (Slurm(), Pbs(), Cobalt(), Lsf())  # the first that finds a job wins


def scheduler_named(name: str | None) -> BatchScheduler | None:
    return next((scheduler for scheduler in SCHEDULERS if scheduler.name == name), None)


def scheduler_of(allocation: Allocation) -> BatchScheduler:
    return scheduler_named(allocation.scheduler) or BatchScheduler()


def batch_scheduler(environ: Mapping[str, str]) -> BatchScheduler:
    """Return the scheduler to submit to. Slurm is tried first, because it may also install qsub and bsub."""
    for scheduler in SCHEDULERS:
        if scheduler.batch_command and which(scheduler.batch_command[0], environ):
            return scheduler
    raise UsageError(
        "No scheduler takes jobs here: sbatch, qsub and bsub are all missing from PATH. "
        "Use a login node; or, to run on this machine, leave out --nodes and --time."
    )


def find_job(environ: Mapping[str, str]) -> Allocation | None:
    for scheduler in SCHEDULERS:
        if job := scheduler.find_job(environ):
            return job
    return None


def job_hosts(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the current job's hosts. This is a generator, so that the job is looked up only when needed."""
    with suppress(UsageError):  # a nodefile exists on the job's first host only
        if job := find_job(environ):
            yield from job.hosts


def job_status(allocation: Allocation, environ: Mapping[str, str]) -> JobStatus:
    return scheduler_of(allocation).status(allocation.job_id, {**environ, **dict(allocation.variables)})


def require_running(allocation: Allocation, environ: Mapping[str, str]) -> None:
    """Raise UsageError if the job is not running. A launcher would wait for minutes before it failed."""
    scheduler = scheduler_of(allocation)
    if scheduler.nodefile_proves_running and allocation.source == scheduler.nodefile_variable:
        return
    status = job_status(allocation, environ)
    if status.running is False:
        remedy = "wait until it runs" if status.waiting else "get a new job, and start from inside it"
        raise UsageError(f"{allocation} {status}: {remedy}.")


def job_end_time(allocation: Allocation) -> float | None:
    """Return when the job will end, as Unix time. It may take the scheduler some seconds to say."""
    return job_status(allocation, os.environ).end_time
