"""The hosts that ranks may run on, and what is known of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ezpz_nb.job.hosts.hostfile import Hosts
from ezpz_nb.job.hosts.hostlist import HostIndex

SCHEDULER_NAMES = {"slurm": "Slurm", "pbs": "PBS", "cobalt": "Cobalt", "lsf": "LSF"}

# Why a job ended, as in `JobStatus.cause`:
CANCELLED = "it was cancelled"
TIME_LIMIT = "it reached its time limit"
PREEMPTED = "it was preempted"
NODE_FAILED = "a node failed"
OUT_OF_MEMORY = "it ran out of memory"


@dataclass(frozen=True)
class Allocation:
    """The hosts of a launch. `slots`, `cpus` and `devices` have a number for each host, or are empty."""

    hosts: tuple[str, ...]
    scheduler: str | None = None  # a key of SCHEDULER_NAMES
    job_id: str | None = None
    source: str = "this machine"
    slots: tuple[int, ...] = ()  # the processes that the job or the hostfile asks for
    cpus: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    in_step: bool = False  # the caller runs inside a Slurm job step, as under JupyterHub
    job_hosts: tuple[str, ...] = ()  # every host of the job, if the user chose `hosts` from among them
    variables: tuple[tuple[str, str], ...] = ()  # the scheduler's environment variables, from `jobenv save`
    slurm_gives_gpus: bool = False  # Slurm allocated the `devices`, so a job step can request them

    def __str__(self) -> str:
        if self.scheduler is None:
            return self.source
        return f"{SCHEDULER_NAMES[self.scheduler]} job {self.job_id or ''}".strip()

    def narrowed_to(self, chosen: Hosts, source: str) -> Allocation | None:
        """Return this job on the chosen hosts only, or None if some lie outside it."""
        known = HostIndex(self.hosts)
        indices = [index for index in map(known.find, chosen.names) if index is not None]
        if len(indices) < len(chosen.names):
            return None
        return replace(
            self,
            hosts=tuple(self.hosts[i] for i in indices),
            source=source,
            slots=chosen.slots,
            cpus=tuple(self.cpus[i] for i in indices) if self.cpus else (),
            devices=tuple(self.devices[i] for i in indices) if self.devices else (),
            job_hosts=self.hosts,
        )


@dataclass(frozen=True)
class JobStatus:
    """A job's status, as its scheduler reports it. A field is None if the scheduler did not report it."""

    running: bool | None = None
    end_time: float | None = None
    waiting: str | None = None  # "pending" or "suspended", for a job that does not run but may yet
    cause: str | None = None  # why the job ended, or is being ended
    # The other fields are set only when the job is looked up by name. They hold the scheduler's own text.
    job_id: str | None = None
    state: str | None = None
    reason: str | None = None  # why the job is waiting
    start_time: str | None = None  # the scheduler's estimate
    exceeds_limits: bool = False  # the job asks for more than its queue allows, so it may never start

    @property
    def finished(self) -> bool:
        return self.running is False and not self.waiting

    def __str__(self) -> str:
        """Describe a job that is not running, in words that follow its name: `is still pending`."""
        if self.waiting:
            return f"is still {self.waiting}"
        return f"has finished ({self.cause})" if self.cause else "has finished"
