"""LSF. A job's hosts come from its environment variables, and its state from `bjobs`."""

from __future__ import annotations

import math
import re
import signal
import time
from collections.abc import Mapping
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import (
    CANCELLED,
    OUT_OF_MEMORY,
    PREEMPTED,
    TIME_LIMIT,
    Allocation,
    JobStatus,
)
from ezpz_nb.job.hosts.hostfile import parse_hosts, read_hostfile
from ezpz_nb.job.schedulers.base import QUEUE_SECONDS, BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.options import Option, merge_settings
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ask

_SECTION = r"(\w+)\[[^][]*\]"  # of a resource requirement, such as span[ptile=4]
_CAUSES = {
    "TERM_RUNLIMIT": TIME_LIMIT,
    "TERM_PREEMPT": PREEMPTED,
    "TERM_MEMLIMIT": OUT_OF_MEMORY,
    "TERM_OWNER": CANCELLED,
    "TERM_ADMIN": CANCELLED,
}


class Lsf(BatchScheduler):
    name = "lsf"
    interactive_command = "bsub"
    job_id_variable = "LSB_JOBID"
    nodefile_variable = "LSB_DJOB_HOSTFILE"
    other_job_variables = ("LSB_MCPU_HOSTS", "LSB_HOSTS")
    variable_prefixes = ("LSB_", "LSF_", "CSM_ALLOCATION_ID")
    nodefile_is_hostfile = False  # it may start with a launch node
    batch_command = ("bsub",)
    cancel_command = "bkill"
    directive = "#BSUB"
    account_option = "-P"
    queue_option = "-q"
    size_options = ("-n", "-nnodes", "-W")
    time_limit_signals = (signal.SIGUSR2,)

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        job_id = environ.get(self.job_id_variable)
        if words := environ.get("LSB_MCPU_HOSTS", "").split():
            if len(words) % 2:
                raise UsageError(
                    "LSB_MCPU_HOSTS does not hold pairs of host and count: give --hosts instead."
                )
            source = "LSB_MCPU_HOSTS"
            hosts = parse_hosts(",".join(f"{host}:{count}" for host, count in zip(words[::2], words[1::2])))
        elif environ.get("LSB_DJOB_HOSTFILE"):
            source = "LSB_DJOB_HOSTFILE"
            hosts = read_hostfile(environ[source])
        elif environ.get("LSB_HOSTS", "").strip():
            source = "LSB_HOSTS"
            hosts = parse_hosts(environ[source])
        else:
            return None
        # Where IBM's CSM allocates whole nodes, the list starts with a launch node that runs no ranks.
        first = 1 if "CSM_ALLOCATION_ID" in environ and len(hosts.names) > 1 else 0
        return Allocation(hosts.names[first:], self.name, job_id, source, cpus=hosts.slots[first:])

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        answer = ask(["bjobs", "-noheader", "-o", "stat time_left", job_id], environ) if job_id else None
        if answer and "is not found" in answer.err + answer.out:
            return JobStatus(running=False)
        if not (answer and answer.ok and answer.out.split()):
            return JobStatus()
        return _status(answer.out.split()[0], answer.out)

    def read_option(self, words: tuple[str, ...]) -> list[Option]:
        flag, value = words[0], " ".join(words[1:])
        if flag == "-R" and re.fullmatch(rf"(\s*{_SECTION})+\s*", value):
            # LSF adds up the sections of all -R flags, but takes only one `span`.
            return [
                Option("-R span" if match[1] == "span" else f"-R {match[0]}", match[0], (flag, match[0]))
                for match in re.finditer(_SECTION, value)
            ]
        if flag == "-R" and "span[" in value:
            return [Option("-R span", value, words)]
        may_repeat = flag in ("-R", "-f")
        return [Option(f"{flag} {value}" if may_repeat else flag, value, words)]

    def combine(self, earlier: Option, later: Option) -> Option:
        if later.name != "-gpu":
            return later
        value = merge_settings(earlier.value, later.value)
        return Option("-gpu", value, ("-gpu", value))

    def requested_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        request = spec.request
        flags = []
        if "-nnodes" not in given:  # IBM's CSM takes -nnodes, and refuses these flags beside it
            # A slot is one CPU. A user who gives one of these two flags counts a slot for each task.
            own = self.merge([request.scheduler_args])
            slots = (spec.tasks_per_node or 1) if "-n" in own or "-R span" in own else spec.cpus_per_node
            flags.append(["-n", str(request.nodes * slots)])
            flags.append(["-R", f"span[ptile={slots}]"])
            flags.append(["-gpu", f"num={request.gpus_per_node}"] if request.gpus_per_node else ["-x"])
        hours, minutes = divmod(math.ceil(request.seconds / 60), 60)
        flags.append(["-W", f"{hours}:{minutes:02}"])
        return flags

    def required_flags(self, spec: JobSpec) -> list[list[str]]:
        flags = [["-J", spec.name], ["-o", spec.output], ["-rn"]]
        if spec.after_job_id:
            flags.append(["-w", f"ended({spec.after_job_id})"])
        return flags

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        match = re.search(r"Job <([0-9]+)>", output)
        job_id = match[1] if match else None
        return job_id, {}

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        columns = "jobid stat time_left estimated_start_time pend_reason delimiter='|'"
        answer = ask(["bjobs", "-a", "-noheader", "-J", name, "-o", columns], environ, QUEUE_SECONDS)
        row = re.search(r"(?m)^([0-9]+)\|(.*?)\|(.*?)\|(.*?)\|(.*)$", answer.out) if answer else None
        if not row:
            is_unknown = answer and re.search("is not found|No .*job found", answer.err + answer.out)
            return JobStatus(running=False) if is_unknown else JobStatus()
        job_id, state, left, start, reason = (text.strip(" -") for text in row.groups())
        status = replace(_status(state, left), job_id=job_id, state=state)
        if not status.waiting:
            return status
        return replace(status, reason=reason or None, start_time=start or None)

    def cause_in_log(self, text: str) -> str | None:
        return next((_CAUSES[word] for word in re.findall(r"(?m)^TERM_\w+", text) if word in _CAUSES), None)


def _status(state: str, time_left: str) -> JobStatus:
    left = re.search(r"([0-9]+):([0-9]+)", time_left)  # hours and minutes
    end = time.time() + int(left[1]) * 3600 + int(left[2]) * 60 if left else None
    if state in ("PEND", "PSUSP", "WAIT", "PROV"):
        return JobStatus(running=False, end_time=end, waiting="pending")
    return JobStatus(running=state == "RUN", end_time=end, waiting="suspended" if "SUSP" in state else None)
