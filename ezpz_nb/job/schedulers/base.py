"""The interface of a batch scheduler."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import read_hostfile
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import Answer

QUEUE_SECONDS = 30.0  # for a question about a job of ours, which the user can stop
PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+")


@dataclass(frozen=True)
class Order:
    """All that the head of a job script says."""

    request: JobRequest
    name: str
    output: str  # the file for the scheduler's own messages
    tasks_per_node: int | None
    after: str | None  # the id of a job that must have ended
    site_flags: Sequence[Sequence[str]]

    def mentions(self, pattern: str) -> bool:
        """Whether a flag of the site's or the user's begins so."""
        lines = [*self.site_flags, self.request.scheduler_args]
        return any(re.match(pattern, word) for line in lines for word in line)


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
    batch_command: tuple[str, ...] = ()  # submits the script on its input; nothing if we cannot submit
    cancel_command = ""
    directive = ""  # opens each line of a script's head
    passes_environment = True  # to the job, where other users cannot read it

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

    def directives(self, order: Order) -> list[str]:
        """Later lines win: the user's flags over the site's, and the job's name over both."""
        asked, fixed = self.job_flags(order)
        lines = [*order.site_flags, *asked, order.request.scheduler_args, *fixed]
        return [" ".join([self.directive, *map(self.quote, words)]) for words in lines if words]

    def job_flags(self, order: Order) -> tuple[list[list[str]], list[list[str]]]:
        """Return the flags that ask for the job, and those that ezpz_nb itself relies on."""
        raise NotImplementedError

    def quote(self, word: str) -> str:
        """Return a word as a directive must have it. No shell reads a directive, so its rules differ."""
        if re.search(r"[\"\\$`]", word) or not word.isprintable():
            raise UsageError(
                f"A {self.directive} line cannot hold {word!r}: "
                "leave out double quotes, backslashes, $, ` and control characters."
            )
        return word if PLAIN_WORD.fullmatch(word) else f'"{word}"'

    def submit_environment(self, environ: Mapping[str, str], request: JobRequest) -> dict[str, str]:
        """Leave out what describes the caller's own job, and whatever would override the script's head."""
        own = (self.job_id_variable, self.nodefile_variable, *self.markers)
        return {name: value for name, value in environ.items() if name not in own}

    def unfiltered(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Leave out the variables that would hide a job from the scheduler's commands."""
        return dict(environ)

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        """Return the new job's id, and the variables that later commands need to find it."""
        raise NotImplementedError

    def is_refusal(self, answer: Answer) -> bool:
        """Whether a submission certainly made no job."""
        return not answer.ok and not re.search(r"(?i)time[d ]*out|connect|communicat|socket", answer.err)

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        """Return the state of this user's job of that name. One that is not known has finished."""
        raise NotImplementedError
