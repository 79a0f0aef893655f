"""The hosts that ranks may run on, and what is known of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ezpz_nb.job.hosts.hostfile import Hosts
from ezpz_nb.job.hosts.hostlist import same_host, short_name

SCHEDULER_NAMES = {"slurm": "Slurm", "pbs": "PBS", "cobalt": "Cobalt", "lsf": "LSF"}


@dataclass(frozen=True)
class Allocation:
    """`slots`, `cpus` and `devices` have one number for each host, or none where they are unknown."""

    hosts: tuple[str, ...]
    scheduler: str | None = None  # a key of SCHEDULER_NAMES
    job_id: str | None = None
    source: str = "this machine"
    slots: tuple[int, ...] = ()  # the processes that the job or the hostfile asks for
    cpus: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    in_step: bool = False  # the caller is itself a task of srun, as under JupyterHub
    job_hosts: tuple[str, ...] = ()  # all of the job's, where `hosts` is the user's choice among them
    variables: tuple[tuple[str, str], ...] = ()  # the scheduler's own, where a saved job supplies them
    slurm_gives_gpus: bool = False  # `devices` are the job's own, so a step can ask for them

    def __str__(self) -> str:
        if self.scheduler is None:
            return self.source
        return f"{SCHEDULER_NAMES[self.scheduler]} job {self.job_id or ''}".strip()

    def narrowed_to(self, chosen: Hosts, source: str) -> Allocation | None:
        """Return this job on the chosen hosts only, or None if some lie outside it."""
        by_name: dict[str, list[int]] = {}
        for index, host in enumerate(self.hosts):
            by_name.setdefault(short_name(host), []).append(index)
        indices = []
        for name in chosen.names:
            matches = [i for i in by_name.get(short_name(name), ()) if same_host(name, self.hosts[i])]
            if not matches:
                return None
            indices.append(matches[0])
        return replace(
            self,
            hosts=tuple(self.hosts[i] for i in indices),
            source=source,
            slots=chosen.slots,
            cpus=tuple(self.cpus[i] for i in indices if self.cpus),
            devices=tuple(self.devices[i] for i in indices if self.devices),
            job_hosts=self.hosts,
        )


@dataclass(frozen=True)
class JobStatus:
    """What a scheduler says of a job; None where it would not say."""

    running: bool | None = None
    end_time: float | None = None
    waiting: str | None = None  # "pending" or "suspended", for a job that does not run but may yet
    cause: str | None = None  # of its end
    # The rest is known only of a job that was looked up by its name, and is in the scheduler's own words.
    job_id: str | None = None
    state: str | None = None
    reason: str | None = None  # for waiting
    start_time: str | None = None  # an estimate
    exceeds_limits: bool = False  # the reason is one that waiting seldom cures

    @property
    def finished(self) -> bool:
        return self.running is False and not self.waiting

    def __str__(self) -> str:
        """What follows the name of a job that does not run."""
        if self.waiting:
            return f"is still {self.waiting}"
        return f"has finished ({self.cause})" if self.cause else "has finished"
