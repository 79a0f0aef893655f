"""Saves a running job, so that a shell or JupyterLab outside the job can use its nodes."""

from __future__ import annotations

import json
import os
import re
import shlex
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostlist import check_host
from ezpz_nb.job.schedulers import find_job, job_status, scheduler_of
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_text, read_versioned, state_folder, state_home, write_whole

VERSION = 1
EXPORTED = "EZPZ_NB_JOBENV"


@dataclass(frozen=True)
class SavedJob:
    path: Path
    allocation: Allocation
    end_time: float | None
    saved_on: str
    nodefile: str | None  # the scheduler's file of hosts, which it deletes when the job ends

    def has_finished(self, environ: Mapping[str, str]) -> bool:
        status = job_status(self.allocation, environ)
        if status.running is not None:
            return status.finished
        if self.nodefile and self.saved_on == socket.gethostname():
            return not os.path.exists(self.nodefile)
        return self.end_time is not None and self.end_time < time.time()

    def exports(self) -> str:
        variables = {**dict(self.allocation.variables), EXPORTED: str(self.path)}
        return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def save(environ: Mapping[str, str]) -> SavedJob:
    job = find_job(environ)
    if job is None:
        raise UsageError("This shell is in no job: run `ezpz-nb jobenv save` inside salloc, qsub -I or bsub.")
    status = job_status(job, environ)
    if status.running is False:
        remedy = "wait until it runs" if status.waiting else "start another"
        raise UsageError(f"{job} {status}: {remedy}, and save that.")
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{job.scheduler}-{job.job_id or job.hosts[0]}")
    folder = state_folder("jobs", environ)
    scheduler = scheduler_of(job)
    variables = scheduler.job_variables(environ)
    if scheduler.nodefile_variable:
        # The scheduler's nodefile exists on the job's first node only, so write a copy.
        slots = job.slots or [1] * len(job.hosts)
        text = "".join(f"{host}\n" * count for host, count in zip(job.hosts, slots))
        variables[scheduler.nodefile_variable] = str(write_whole(folder / f"{name}.hosts", text))
    record = {
        "version": VERSION,
        "scheduler": job.scheduler,
        "job_id": job.job_id,
        "hosts": job.hosts,
        "slots": job.slots,
        "cpus": job.cpus,
        "variables": variables,
        "end_time": status.end_time,
        "saved_on": socket.gethostname(),
        "nodefile": scheduler.nodefile(job, environ),
    }
    return _read(write_whole(folder / f"{name}.json", json.dumps(record, indent=1)))


def load(job_id: str | None, environ: Mapping[str, str]) -> SavedJob:
    """Make a saved job the one that launches use when they are in no job of their own."""
    paths = sorted((state_home(environ) / "jobs").glob("*-*.json"), key=os.path.getmtime)
    saved = [job for job in map(_read, paths) if job_id is None or _has_id(job, job_id)]
    if not saved:
        which = "No job" if job_id is None else f"No job {job_id}"
        raise UsageError(f"{which} has been saved: run `ezpz-nb jobenv save` inside the job first.")
    running = [job for job in saved if not job.has_finished(environ)]
    if not running:
        raise UsageError(f"{saved[-1].allocation} has finished: start another, and save that.")
    if len(running) > 1:
        ids = ", ".join(str(job.allocation.job_id) for job in running)
        raise UsageError(f"Several saved jobs are running ({ids}): name one, as `ezpz-nb jobenv load JOB`.")
    write_whole(_loaded_path(environ), read_text(running[0].path, "saved job"))
    for job in saved:
        if job not in running:
            job.path.with_suffix(".hosts").unlink(missing_ok=True)
            job.path.unlink(missing_ok=True)
    return running[0]


def unload(environ: Mapping[str, str]) -> bool:
    was_loaded = _loaded_path(environ).exists()
    _loaded_path(environ).unlink(missing_ok=True)
    return was_loaded


def loaded_job(environ: Mapping[str, str]) -> Allocation | None:
    if not _loaded_path(environ).exists():
        return None
    return _if_running(_read(_loaded_path(environ)), environ, "run `ezpz-nb jobenv unload`")


def exported_job(environ: Mapping[str, str]) -> Allocation | None:
    """Return the job from `eval "$(ezpz-nb jobenv load)"`, unless the shell has since entered another job."""
    if not environ.get(EXPORTED) or not os.path.exists(environ[EXPORTED]):
        return None
    job = _read(Path(environ[EXPORTED]))
    if environ.get(scheduler_of(job.allocation).job_id_variable) != job.allocation.job_id:
        return None
    return _if_running(job, environ, "open a new shell")


def _if_running(job: SavedJob, environ: Mapping[str, str], remedy: str) -> Allocation:
    if job.has_finished(environ):
        raise UsageError(f"The loaded {job.allocation} has finished: load another job, or {remedy}.")
    return replace(job.allocation, source="ezpz-nb jobenv load")


def _has_id(job: SavedJob, job_id: str) -> bool:
    full_id = job.allocation.job_id or ""
    without_server = full_id.partition(".")[0]
    return job_id in (full_id, without_server)


def _loaded_path(environ: Mapping[str, str]) -> Path:
    return state_home(environ) / "jobs" / "loaded.json"


def _read(path: Path) -> SavedJob:
    record = read_versioned(path, "saved job", VERSION)
    try:
        variables = tuple((name, str(value)) for name, value in record["variables"].items())
        allocation = Allocation(
            hosts=tuple(map(check_host, record["hosts"])),
            scheduler=record["scheduler"],
            job_id=record["job_id"],
            slots=tuple(map(int, record["slots"])),
            cpus=tuple(map(int, record["cpus"])),
            variables=variables,
        )
        end_time = None if record["end_time"] is None else float(record["end_time"])
        has_known_scheduler = bool(scheduler_of(allocation).name)
        counts_fit_hosts = all(
            len(counts) in (0, len(allocation.hosts)) for counts in (allocation.slots, allocation.cpus)
        )
        names_are_valid = all(name.isidentifier() for name, _ in variables)
        if allocation.hosts and has_known_scheduler and counts_fit_hosts and names_are_valid:
            return SavedJob(path, allocation, end_time, record["saved_on"], record["nodefile"])
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        pass
    raise UsageError(f"The saved job {path} is damaged: remove it, and run `ezpz-nb jobenv save` again.")
