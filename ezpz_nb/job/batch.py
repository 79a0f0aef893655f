"""The jobs that we submit. Each has a private folder, and a name by which the scheduler finds it.

A name is never used twice, which an id may be; and it is known even when the submit command gave no answer.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ezpz_nb.job.hosts.allocation import SCHEDULER_NAMES, Allocation, JobStatus
from ezpz_nb.job.launch.environment import without_stale
from ezpz_nb.job.machines import Machine, machine_for
from ezpz_nb.job.schedulers import SCHEDULERS, batch_scheduler
from ezpz_nb.job.schedulers.base import Order, Scheduler
from ezpz_nb.job.schedulers.request import JobRequest, split_flags
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.programs import ask
from ezpz_nb.system.state_dir import read_versioned, state_folder, state_home, write_whole, writing_in

VERSION = 1
SUBMIT_SECONDS = 120.0
_RECORD, _WITHDRAWN, _ENDED, _FORGOTTEN = "job.json", "withdrawn", "ended.json", "forgotten"
_GIVEN_BACK, _ENVIRONMENT = "given-back", "environment.sh"
_SHELLS_OWN = ("_", "BASHOPTS", "EUID", "HOSTNAME", "OLDPWD", "PPID", "PWD", "SHELLOPTS", "SHLVL", "UID")
_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("scheduler", "title", "cwd", "host"), str),
    **dict.fromkeys(("request", "details", "variables"), dict),
    "submitted_at": (int, float),
    "job_id": (str, type(None)),
}


@dataclass
class BatchJob:
    folder: Path
    scheduler: Scheduler
    request: JobRequest
    title: str
    cwd: str
    details: dict[str, Any]
    host: str = field(default_factory=socket.gethostname)
    submitted_at: float = field(default_factory=time.time)
    job_id: str | None = None
    variables: dict[str, str] = field(default_factory=dict)  # that the scheduler's commands need to find it
    script: str = ""

    @classmethod
    def prepare(
        cls,
        request: JobRequest,
        command: Callable[[Path], Sequence[str]],
        *,
        title: str,
        ranks_per_node: int | None = None,
        after: BatchJob | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> BatchJob:
        """Write nothing. `command` gets the job's folder; `after` must have ended first, in any way."""
        scheduler = after.scheduler if after else batch_scheduler(os.environ)
        # A successor is submitted on a compute node, and gets the defaults of the host where it all began.
        host = after.host if after else socket.gethostname()
        site = machine_for(host) or Machine("")
        request = replace(
            request,
            account=request.account or site.account,
            queue=request.queue or site.queue,
            gpus_per_node=request.gpus_per_node or site.gpus_per_node or None,
        )
        folder = state_home() / "batch" / f"ezpz-{os.urandom(5).hex()}"  # an older PBS allows 15 characters
        job = cls(folder, scheduler, request, title, working_dir(), dict(details or {}), host)
        where = f"A directive of {site.name} in machines.json"
        extra = [
            split_flags(line.strip().removeprefix(scheduler.directive), where) for line in site.directives
        ]
        if after and not (after.job_id or after.status().job_id):
            raise UsageError(f"{after} has no id, so no job can be made to follow it.")
        tasks, output = ranks_per_node or request.gpus_per_node, str(folder / "scheduler.log")
        order = Order(request, job.name, output, tasks, after.job_id if after else None, extra)
        environment = shlex.quote(str(folder / _ENVIRONMENT))
        lines = [
            "#!/bin/bash",
            *scheduler.directives(order),
            "",
            f"[ -e {shlex.quote(str(folder / _WITHDRAWN))} ] && exit 0",
            f"exec >>{shlex.quote(str(job.log))} 2>&1",
            *([] if scheduler.passes_environment else [f"source {environment}", f"/bin/rm -f {environment}"]),
            *site.setup,
            f"cd {shlex.quote(job.cwd)} || exit 1",
            f"exec {shlex.join(command(folder))}",
        ]
        job.script = "\n".join(lines) + "\n"
        return job

    @classmethod
    def open(cls, folder: Path) -> BatchJob:
        record = read_versioned(folder / _RECORD, "job record", VERSION)
        try:
            if wrong := [key for key, kind in _TYPES.items() if not isinstance(record.get(key), kind)]:
                raise ValueError(f'"{wrong[0]}" is missing or of the wrong type')
            name = record.pop("scheduler")
            if not (scheduler := next((each for each in SCHEDULERS if each.name == name), None)):
                raise ValueError(f"there is no scheduler {name!r}")
            request = JobRequest(**record.pop("request"))
            del record["version"]
            return cls(folder, scheduler, request, **record)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The job record {folder / _RECORD} is damaged ({str(error).rstrip('.')}): "
                "mend it, or remove its folder."
            ) from None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def withdrawn(self) -> bool:
        return os.path.exists(self.folder / _WITHDRAWN)

    @property
    def given_back(self) -> bool:
        """Whether its kernel was done with it. To the scheduler, that is a cancellation like any other."""
        return os.path.exists(self.folder / _GIVEN_BACK)

    @property
    def allocation(self) -> Allocation:
        """Without its hosts, which only the job itself knows."""
        return Allocation((), self.scheduler.name, self.job_id, variables=tuple(self.variables.items()))

    def __str__(self) -> str:
        return f"{SCHEDULER_NAMES[self.scheduler.name]} job {self.job_id or self.name}"

    def create_folder(self) -> None:
        """For files that must be there before the job is submitted."""
        with writing_in(state_folder("batch")):
            self.folder.mkdir(mode=0o700, exist_ok=True)
        self._write_record()

    def submit(self) -> None:
        """Return with the job in the queue; or raise, and see to it that it never does any work."""
        self.create_folder()
        write_whole(self.folder / "job.sh", self.script)
        program = self.scheduler.batch_command[0]
        environ = self.scheduler.submit_environment(without_stale(os.environ, ()), self.request)
        if not self.scheduler.passes_environment:
            write_whole(self.folder / _ENVIRONMENT, _as_exports(environ))
        try:
            answer = ask(self.scheduler.batch_command, environ, SUBMIT_SECONDS, self.script, self.cwd)
            if answer and answer.ok:
                self.job_id, self.variables = self.scheduler.read_submission(answer.out)
            # A command that failed, or fell silent, may have been heard all the same.
            if self.job_id or self.status().job_id:
                self._write_record()
                return
        except BaseException:
            with contextlib.suppress(UsageError):
                self.cancel()
            raise
        self._withdraw()
        if answer is None:
            raise UsageError(
                f"{program} gave no answer within {SUBMIT_SECONDS:g} s, and the queue shows no job "
                f"{self.name}. If that turns up after all, it ends as it starts; `ezpz-nb jobs` lists it."
            )
        words = textwrap.indent((answer.err + answer.out).strip() or "(nothing)", "  ")
        if self.scheduler.is_refusal(answer):
            shutil.rmtree(self.folder, ignore_errors=True)
        raise UsageError(f"{program} refused the job:\n{words}\nAdd --dry-run to see the script that it got.")

    def status(self) -> JobStatus:
        """`running` is None if the scheduler does not answer."""
        earlier = None
        with contextlib.suppress(OSError, ValueError, TypeError):
            earlier = JobStatus(**json.loads((self.folder / _ENDED).read_text()))
        if earlier and (self.folder / _FORGOTTEN).exists():
            return earlier
        status = self.scheduler.look_up(self.name, {**os.environ, **self.variables})
        self.job_id = self.job_id or status.job_id
        # Machines share home folders, and one machine's scheduler has never heard of another's jobs.
        if status.finished and self.job_id and (status.job_id or self.host == socket.gethostname()):
            with contextlib.suppress(UsageError, OSError):  # the scheduler soon forgets why it ended
                if status.job_id or not earlier:
                    write_whole(self.folder / _ENDED, json.dumps(asdict(status)))
                if not status.job_id:
                    (self.folder / _FORGOTTEN).touch()
        return earlier if earlier and not status.job_id else status

    def cancel(self, given_back: bool = False) -> None:
        with contextlib.suppress(OSError):
            if given_back and not self.withdrawn:
                (self.folder / _GIVEN_BACK).touch()
            self._withdraw()
        if (status := self.status()).finished:
            return
        program, environ = self.scheduler.cancel_command, {**os.environ, **self.variables}
        answer = None
        if status.job_id:  # only the id that goes with the name now
            answer = ask([program, status.job_id], self.scheduler.unfiltered(environ), SUBMIT_SECONDS)
        if not (answer and answer.ok) and not self.status().finished:
            why = (answer.err + answer.out).strip() if answer else "the scheduler does not answer"
            remedy = f"run {program} {self.job_id}" if self.job_id else "look for it in the queue"
            raise UsageError(f"{self} could not be cancelled ({why}): {remedy}.")

    def _withdraw(self) -> None:
        """Have the job end as it starts, if it ever does."""
        (self.folder / _WITHDRAWN).touch()
        (self.folder / _ENVIRONMENT).unlink(missing_ok=True)

    def _write_record(self) -> None:
        record = {**vars(self), "scheduler": self.scheduler.name, "request": asdict(self.request)}
        del record["folder"], record["script"]
        write_whole(self.folder / _RECORD, json.dumps({"version": VERSION, **record}, indent=1))


def _as_exports(environ: Mapping[str, str]) -> str:
    """Return a script that gives bash this environment, with exported functions such as `module`."""
    lines = []
    for name, value in environ.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w.:-]+)%%", name):
            lines.append(f"eval {shlex.quote(f'{function[1]} {value}')} && export -f {function[1]}\n")
        elif name.isascii() and name.isidentifier() and name not in _SHELLS_OWN:
            lines.append(f"export {name}={shlex.quote(value)}\n")
    return "".join(lines)


def all_jobs(on_damage: Callable[[UsageError], object] = lambda _: None) -> list[BatchJob]:
    """Oldest first. A record that cannot be read is left out, and its error goes to `on_damage`."""
    jobs = []
    for path in (state_home() / "batch").glob(f"*/{_RECORD}"):
        try:
            jobs.append(BatchJob.open(path.parent))
        except UsageError as error:
            on_damage(error)
    return sorted(jobs, key=lambda job: job.submitted_at)
