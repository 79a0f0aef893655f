"""LSF. A job's hosts come from its environment variables, and its state from `bjobs`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostfile import parse_hosts, read_hostfile
from ezpz_nb.job.schedulers.base import QUEUE_SECONDS, BatchScheduler, JobSpec
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ask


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

    def resource_flags(self, spec: JobSpec) -> list[list[str]]:
        request = spec.request
        flags = []
        if not spec.has_flag("-nnodes"):  # IBM's CSM takes -nnodes, and refuses these flags beside it
            tasks = spec.tasks_per_node or 1
            flags.append(["-n", str(request.nodes * tasks)])
            flags.append(["-R", f"span[ptile={tasks}]"])
            flags.append(["-gpu", f"num={request.gpus_per_node}"] if request.gpus_per_node else ["-x"])
        hours, minutes = divmod(math.ceil(request.seconds / 60), 60)
        flags.append(["-W", f"{hours}:{minutes:02}"])
        if request.account:
            flags.append(["-P", request.account])
        if request.queue:
            flags.append(["-q", request.queue])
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


def _status(state: str, time_left: str) -> JobStatus:
    left = re.search(r"([0-9]+):([0-9]+)", time_left)  # hours and minutes
    end = time.time() + int(left[1]) * 3600 + int(left[2]) * 60 if left else None
    if state in ("PEND", "PSUSP", "WAIT", "PROV"):
        return JobStatus(running=False, end_time=end, waiting="pending")
    return JobStatus(running=state == "RUN", end_time=end, waiting="suspended" if "SUSP" in state else None)
