"""The interface of a batch scheduler."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import read_hostfile
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ProgramOutput

QUEUE_SECONDS = 30.0  # the time-out for looking up a submitted job; long, since the user can interrupt it
PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+")


@dataclass(frozen=True)
class JobSpec:
    """Everything that goes into the directives of a job script, such as its #SBATCH lines."""

    request: JobRequest
    name: str
    output: str  # the file for the scheduler's own messages
    tasks_per_node: int | None
    after_job_id: str | None  # the job starts only when this one has ended
    site_flags: Sequence[Sequence[str]]  # from machines.json: the words of each directive

    def has_flag(self, pattern: str) -> bool:
        """Whether the site or the user gave a flag that starts with this regular expression."""
        lines = [*self.site_flags, self.request.scheduler_args]
        return any(re.match(pattern, word) for line in lines for word in line)


class BatchScheduler:
    """The interface of a scheduler. An instance of this base class stands for "no scheduler"."""

    name = ""  # as in `Allocation.scheduler` and in saved jobs
    interactive_command = ""  # starts an interactive job
    launcher = ""  # the scheduler's own launcher, which mpiexec also uses to reach the job's hosts
    job_id_variable = ""
    nodefile_variable = ""
    other_job_variables: tuple[str, ...] = ()  # like the two above, these are set only inside a job
    variable_prefixes: tuple[str, ...] = ()  # how the names of the variables that describe a job begin
    gpu_variables: tuple[str, ...] = ()  # these are set if the scheduler chose the caller's GPUs
    nodefile_is_hostfile = True  # the nodefile lists only hosts that run ranks
    nodefile_proves_running = False  # the nodefile exists only while the job runs
    batch_command: tuple[str, ...] = ()  # submits the script on its stdin; empty if submitting is unsupported
    cancel_command = ""
    directive = ""  # the prefix of a directive in a job script, such as #SBATCH
    passes_environment = True  # the batch command passes the environment on without showing it to other users

    def in_job(self, environ: Mapping[str, str]) -> bool:
        """Whether the environment belongs to a job. No file is read and no program is run."""
        return any(environ.get(name) for name in self._variables_set_in_a_job())

    def _variables_set_in_a_job(self) -> tuple[str, ...]:
        return (self.job_id_variable, self.nodefile_variable, *self.other_job_variables)

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        """Return the job that the variables describe, by default from its nodefile."""
        if not environ.get(self.nodefile_variable):
            return None
        hosts = read_hostfile(environ[self.nodefile_variable])
        job_id = environ.get(self.job_id_variable) or None
        return Allocation(hosts.names, self.name, job_id, self.nodefile_variable, hosts.slots)

    def nodefile(self, job: Allocation, environ: Mapping[str, str]) -> str | None:
        """Return the scheduler's file of hosts, if the job was read from it."""
        return environ.get(self.nodefile_variable) if job.source == self.nodefile_variable else None

    def job_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that describe the job as a whole, and not one step or task."""
        return {
            name: value for name, value in sorted(environ.items()) if name.startswith(self.variable_prefixes)
        }

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        return JobStatus()

    def count_gpus(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        """Return the job's GPUs on each host; nothing if it has none, or the scheduler does not say."""
        return ()

    def tasks_per_node(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        """Return the tasks that the job asked for on each host, even where the caller's step hides that."""
        return job.slots

    def components(self, environ: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
        """Return the hosts of each component of a heterogeneous job; nothing for any other job."""
        return ()

    def directives(self, spec: JobSpec) -> list[str]:
        """Return the script's directives. Later lines override earlier ones, so the order matters."""
        lines = [
            *spec.site_flags,
            *self.resource_flags(spec),
            spec.request.scheduler_args,
            *self.required_flags(spec),
        ]
        return [" ".join([self.directive, *map(self.quote, words)]) for words in lines if words]

    def resource_flags(self, spec: JobSpec) -> list[list[str]]:
        """Return the flags that request nodes, time, an account and a queue. Users may override them."""
        raise NotImplementedError

    def required_flags(self, spec: JobSpec) -> list[list[str]]:
        """Return the flags that ezpz_nb relies on, such as the job's name. Nothing overrides them."""
        raise NotImplementedError

    def quote(self, word: str) -> str:
        """Quote a word for a directive. The scheduler parses those, so the shell's rules do not apply."""
        if re.search(r"[\"\\$`]", word) or not word.isprintable():
            raise UsageError(
                f"A {self.directive} line cannot hold {word!r}: "
                "leave out double quotes, backslashes, $, ` and control characters."
            )
        return word if PLAIN_WORD.fullmatch(word) else f'"{word}"'

    def submit_environment(self, environ: Mapping[str, str], request: JobRequest) -> dict[str, str]:
        """Return `environ` without the current job's variables, or any that override a directive."""
        of_current_job = self._variables_set_in_a_job()
        return {name: value for name, value in environ.items() if name not in of_current_job}

    def without_filters(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return `environ` without the variables that would hide a job from the scheduler's commands."""
        return dict(environ)

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        """Return the new job's id, and the variables that later commands need to find it."""
        raise NotImplementedError

    def is_refusal(self, answer: ProgramOutput) -> bool:
        """Whether a submission certainly created no job. After a network error, it may have created one."""
        return not answer.ok and not re.search(r"(?i)time[d ]*out|connect|communicat|socket", answer.err)

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        """Return the status of this user's job of that name. A job that is not listed counts as finished."""
        raise NotImplementedError
