"""The interface of a batch scheduler."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import read_hostfile
from ezpz_nb.job.schedulers.options import Option, split_at_flags
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ProgramOutput

QUEUE_SECONDS = 30.0  # the time-out for looking up a submitted job; long, since the user can interrupt it
# For a rank, the threads of its collectives and a loader's workers. Few nodes have fewer for each GPU.
CPUS_PER_GPU = 4
PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+")


@dataclass(frozen=True)
class JobSpec:
    """Everything that goes into the directives of a job script, such as its #SBATCH lines."""

    request: JobRequest
    name: str
    output: str  # the file for the scheduler's own messages
    tasks_per_node: int | None
    after_job_id: str | None  # the job starts only when this one has ended
    site_flags: Sequence[Sequence[str]] = ()  # from machines.json: the words of each directive
    cpus_per_gpu: int | None = None  # if the site names a number
    queue_flag: str | None = None  # if the site's queues are not chosen with the scheduler's usual flag
    whole_nodes: bool = False  # the site gives out only whole nodes, so a job names no CPUs or GPUs
    counts_gpus: bool = False  # the queue reads the job's size as a number of GPUs on one node
    outlives_nodes: bool = False  # the job goes on when a node other than its first fails

    @property
    def cpus_per_node(self) -> int:
        """Several CPUs for each GPU, and at least one for each task."""
        for_gpus = (self.request.gpus_per_node or 0) * (self.cpus_per_gpu or CPUS_PER_GPU)
        return max(for_gpus, self.tasks_per_node or 1)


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
    # The names of options, as `read_option` gives them:
    account_option = ""
    queue_option = ""
    size_options: tuple[str, ...] = ()  # these set a job's nodes or its time limit
    too_many_jobs = r"(?!)"  # matches the refusal of a user who has as many jobs as a queue allows
    leaving_states: tuple[str, ...] = ()  # of a job that has ended, and still counts against such a limit
    time_limit_signals: tuple[signal.Signals, ...] = ()  # sent at the time limit, other than SIGTERM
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

    def imposed_variables(self, environ: Mapping[str, str]) -> tuple[str, ...]:
        """Return the variables that the scheduler set unasked, and that would mislead the ranks."""
        return ()

    def directives(self, spec: JobSpec) -> list[str]:
        """Return the script's directives.

        Each option is written once, because the schedulers differ in which of two they obey.
        """
        given = self.merge([*spec.site_flags, spec.request.scheduler_args])
        from_weakest_to_strongest = [
            *self.default_flags(spec, given),
            *spec.site_flags,
            *self.requested_flags(spec, given),
            *self._account_and_queue_flags(spec),
            spec.request.scheduler_args,
            *self.required_flags(spec),
        ]
        options = self.merge(from_weakest_to_strongest).values()
        return [" ".join([self.directive, *map(self.quote, option.words)]) for option in options]

    def chosen_value(self, spec: JobSpec, name: str) -> str | None:
        """Return the value that the site, --account, --queue or the user's flags give this option."""
        lines = [*spec.site_flags, *self._account_and_queue_flags(spec), spec.request.scheduler_args]
        option = self.merge(lines).get(name)
        return option.value if option else None

    def _account_and_queue_flags(self, spec: JobSpec) -> list[list[str]]:
        values = {
            self.account_option: spec.request.account,
            spec.queue_flag or self.queue_option: spec.request.queue,
        }
        return [
            [f"{flag}={value}"] if flag.startswith("--") else [flag, value]
            for flag, value in values.items()
            if value
        ]

    def merge(self, lines: Iterable[Sequence[str]]) -> dict[str, Option]:
        """Return the options in these lines by name. A later option overrides an earlier one."""
        options: dict[str, Option] = {}
        for line in lines:
            for words in split_at_flags(line):
                for option in self.read_option(words):
                    earlier = options.pop(option.name, None)
                    options[option.name] = self.combine(earlier, option) if earlier else option
        return options

    def read_option(self, words: tuple[str, ...]) -> list[Option]:
        """Read a flag and its values. A flag that holds several resources gives an option for each."""
        return [Option(words[0], " ".join(words[1:]), words)]

    def combine(self, earlier: Option, later: Option) -> Option:
        """Return what stands for two options of one name."""
        return later

    def default_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        """Return our guesses, such as the number of CPUs. The site and the user override them.

        `given` has the site's options and the user's.
        """
        return []

    def requested_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        """Return the flags for the nodes, GPUs and time that were asked for. The user overrides them."""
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

    def submit_environment(self, environ: Mapping[str, str], spec: JobSpec) -> dict[str, str]:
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

    def cause_in_log(self, text: str) -> str | None:
        """Return why a job ended, if the scheduler wrote that into the job's output."""
        return None
