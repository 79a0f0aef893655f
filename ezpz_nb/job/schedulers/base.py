"""The interface of a batch scheduler."""

from __future__ import annotations

from collections.abc import Mapping

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import read_hostfile


class Scheduler:
    """What the rest of the package may ask of a scheduler. The base class stands for having none."""

    name = ""  # as in `Allocation.scheduler` and in saved jobs
    submit_command = ""  # starts an interactive job
    launcher = ""  # the scheduler's own, which mpiexec also uses to reach the job's hosts
    job_id_variable = ""
    nodefile_variable = ""
    markers: tuple[str, ...] = ()  # other variables that are set only in a job
    prefixes: tuple[str, ...] = ()  # of the variables that describe the job
    gpu_variables: tuple[str, ...] = ()  # set where the scheduler chose the caller's GPUs
    nodefile_is_hostfile = True  # it lists only hosts that run ranks
    nodefile_proves_running = False

    def in_job(self, environ: Mapping[str, str]) -> bool:
        """Whether the variables speak of a job. No file is read and no program is run."""
        return any(map(environ.get, (self.job_id_variable, self.nodefile_variable, *self.markers)))

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        """Return the job that the variables describe, by default from its nodefile."""
        if not environ.get(self.nodefile_variable):
            return None
        hosts, job_id = read_hostfile(environ[self.nodefile_variable]), environ.get(self.job_id_variable)
        return Allocation(hosts.names, self.name, job_id or None, self.nodefile_variable, hosts.slots)

    def nodefile(self, job: Allocation, environ: Mapping[str, str]) -> str | None:
        """Return the scheduler's file of hosts, if the job was read from it."""
        return environ.get(self.nodefile_variable) if job.source == self.nodefile_variable else None

    def job_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that describe the job as a whole, and not one step or task."""
        return {name: value for name, value in sorted(environ.items()) if name.startswith(self.prefixes)}

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        return JobStatus()

    def count_gpus(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        """Return the job's GPUs on each host; nothing if it has none, or the scheduler does not say."""
        return ()

    def tasks_per_node(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        """Return the tasks that the job asked for on each host, even where the caller's step hides that."""
        return job.slots

    def parts(self, environ: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
        """Return the hosts of each part of a heterogeneous job; nothing for any other job."""
        return ()
