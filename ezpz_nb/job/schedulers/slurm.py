"""Slurm: the job's nodes, what it holds on each, its state, and how to ask for one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.hosts.hostlist import expand_counts, expand_hostlist
from ezpz_nb.job.schedulers.base import PLAIN_WORD, QUEUE_SECONDS, Order, Scheduler
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import Answer, ask, parse_duration

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch, extern and interactive steps keep the job's own task counts
_JOB_NAMES = ("SLURM_JOBID", "SLURM_NODELIST", "SLURM_NETWORK", "SLURM_WORKING_CLUSTER", "SLURM_HET_SIZE")
_FILTERS = ("SQUEUE_", "SCANCEL_")  # a user's SQUEUE_PARTITION, say, would hide the job
# sbatch prefers these variables, after SBATCH_, to a script's head.
_SET_BY_US = ("TIMELIMIT", "JOB_NAME", "OUTPUT", "ERROR", "EXPORT", "REQUEUE", "WAIT", "ARRAY_INX")
# Unless a site enforces its limits at submission, such a job is accepted and waits for ever.
_BEYOND_LIMITS = r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|\w+PerJob"
_LIVE_STATES = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING")
_WAITING_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"), "pending"),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), "suspended"),
}
_CAUSES = {
    "CANCELLED": "it was cancelled",
    "TIMEOUT": "it reached its time limit",
    "PREEMPTED": "it was preempted",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
}


class Slurm(Scheduler):
    name = "slurm"
    submit_command = "salloc"
    launcher = "srun"
    job_id_variable = "SLURM_JOB_ID"
    markers = ("SLURM_JOBID", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    prefixes = ("SLURM_JOB_", "SLURM_CONF", "SLURM_SUBMIT_", "SLURM_ARRAY_", "SLURM_CLUSTER")
    gpu_variables = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
    batch_command = ("sbatch", "--parsable")
    cancel_command = "scancel"
    directive = "#SBATCH"

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        job_id = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")
        if len(self.parts(environ)) > 1:
            return self._find_heterogeneous(environ)
        nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
        source = "SLURM_JOB_NODELIST"
        if job_id and not nodelist:  # an ssh session adopted into a job has the id alone
            answer = _squeue(job_id, environ, "--format=%N")
            if not (answer and answer.ok and answer.out.strip()):
                if (state := self.status(job_id, environ)).waiting:
                    raise UsageError(f"Slurm job {job_id} {state}, and has no nodes yet: wait until it runs.")
                raise UsageError(
                    f"SLURM_JOB_ID is {job_id}, but squeue lists no nodes for it: unset it, or give --hosts."
                )
            nodelist, source = answer.out, "squeue"
        hosts = tuple(dict.fromkeys(expand_hostlist(nodelist or "")))
        if not hosts:
            return None

        def per_host(name: str) -> tuple[int, ...]:
            counts = expand_counts(environ[name]) if environ.get(name) else ()
            return counts if len(counts) == len(hosts) else ()

        # Without a request for tasks, Slurm fills SLURM_TASKS_PER_NODE with the numbers of CPUs.
        asked = "SLURM_NTASKS" in environ or "SLURM_NTASKS_PER_NODE" in environ
        step = environ.get("SLURM_STEP_ID", "")
        in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
        return Allocation(
            hosts,
            self.name,
            job_id,
            source,
            slots=per_host("SLURM_TASKS_PER_NODE") if asked and not in_step else (),
            cpus=per_host("SLURM_JOB_CPUS_PER_NODE"),
            in_step=in_step,
        )

    def _find_heterogeneous(self, environ: Mapping[str, str]) -> Allocation:
        """Each part has a job's variables, with a suffix. A host in several parts counts in its first."""
        found = []
        for index in range(len(self.parts(environ))):
            suffix = f"_HET_GROUP_{index}"
            own = {name.removesuffix(suffix): environ[name] for name in environ if name.endswith(suffix)}
            found.append(self.find_job({"SLURM_STEP_ID": environ.get("SLURM_STEP_ID", ""), **own}))
        each = [part for part in found if part]
        hosts = tuple(dict.fromkeys(host for part in each for host in part.hosts))

        def joined(counts: list[tuple[int, ...]]) -> tuple[int, ...]:
            pairs = [pair for part, own in zip(each, counts) for pair in zip(part.hosts, own)]
            by_host = dict(reversed(pairs))
            return tuple(by_host[host] for host in hosts) if all(counts) else ()

        return replace(
            each[0],
            hosts=hosts,
            job_id=each[0].job_id or environ.get("SLURM_JOB_ID"),
            source="SLURM_JOB_NODELIST_HET_GROUP_*",
            slots=joined([part.slots for part in each]),
            cpus=joined([part.cpus for part in each]),
        )

    def job_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        names = {*super().job_variables(environ), *_JOB_NAMES} - {"SLURM_JOB_NUM_NODES"}  # srun's --nodes
        return {name: environ[name] for name in sorted(names) if name in environ}

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        answer = _squeue(job_id, environ, "--states=all", "--format=%T %L %r") if job_id else None
        if answer and "Invalid job id" in answer.err:
            return JobStatus(running=False)
        if answer and answer.ok:
            return _status(*answer.out.strip().partition("\n")[0].split(" ", 2))
        end = environ.get("SLURM_JOB_END_TIME", "")
        return JobStatus(end_time=float(end) if end.isdecimal() and int(end) else None)

    def count_gpus(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        """The controller is asked first, since a step may see fewer."""
        counts = _parse_gpus(_details(job, environ))
        if counts:
            return tuple(counts.get(host, 0) for host in job.hosts) if any(counts.values()) else ()
        for name in ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"):
            if count := sum(map(int, re.findall(r"(?:^|[:,])([0-9]+)(?=,|$)", environ.get(name, "")))):
                return (count,) * len(job.hosts)
        return ()

    def tasks_per_node(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        details = _details(job, environ)
        asked = {
            host: int(count)
            for nodes, count in re.findall(r"(?s)\sNodeList=(\S+).*?NtasksPerN:B:S:C=([0-9]+)", details)
            for host in expand_hostlist(nodes)
        }
        variable = "" if details else environ.get("SLURM_NTASKS_PER_NODE", "")
        counts = tuple(asked.get(host, int(variable) if variable.isdecimal() else 0) for host in job.hosts)
        return counts if all(counts) else ()

    def parts(self, environ: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
        found: list[tuple[str, ...]] = []
        while nodelist := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(found)}"):
            found.append(tuple(expand_hostlist(nodelist)))
        return tuple(found)

    def job_flags(self, order: Order) -> tuple[list[list[str]], list[list[str]]]:
        request = order.request
        # Left to itself, Slurm may give one core of each node, and none of its GPUs.
        is_part = request.gpus_per_node or order.mentions(
            r"--(gres|gpus|cpus|exclusive|oversubscribe)|-[Gcs]"
        )
        asked = {
            "nodes": request.nodes,
            "time": request.clock,
            "account": request.account,
            "partition": request.queue,
            "gpus-per-node": request.gpus_per_node,
            "ntasks-per-node": None if order.mentions("--ntasks|-n") else order.tasks_per_node,
        }
        fixed = {
            "dependency": order.after and f"afterany:{order.after}",
            "job-name": order.name,
            "output": order.output.replace("%", "%%"),
            "export": "ALL",
        }
        first, last = (
            [[f"--{name}={value}"] for name, value in each.items() if value] for each in (asked, fixed)
        )
        return first + [["--exclusive"]] * (not is_part), [*last, ["--no-requeue"]]

    def quote(self, word: str) -> str:
        if PLAIN_WORD.fullmatch(word) or not word.isprintable():
            return super().quote(word)
        return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", word))

    def submit_environment(self, environ: Mapping[str, str], request: JobRequest) -> dict[str, str]:
        given = {
            "ACCOUNT": request.account,
            "PARTITION": request.queue,
            "GPUS_PER_NODE": request.gpus_per_node,
        }
        ours = [*_SET_BY_US, *filter(given.get, given)]
        overriding = {f"SBATCH_{name}" for name in ours}
        return {name: value for name, value in environ.items() if name not in overriding}

    def unfiltered(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environ.items() if not name.startswith(_FILTERS)}

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        found = re.findall(r"(?m)^([0-9]+)(?:;(\S+))?\s*$", output)  # a site's wrapper may say more
        job_id, cluster = found[-1] if found else (None, "")
        return job_id, {"SLURM_CLUSTERS": cluster} if cluster else {}

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        chosen = [f"--name={name}", f"--user={os.getuid()}", "--all", "--states=all"]
        command = ["squeue", "--noheader", *chosen, "--format=%i|%T|%L|%S|%r"]
        if not (answer := ask(command, self.unfiltered(environ), QUEUE_SECONDS)) or not answer.ok:
            return JobStatus()
        if not (row := re.search(r"(?m)^(\S+?)\|(.*?)\|(.*?)\|(.*?)\|(.*)$", answer.out)):
            return JobStatus(running=False)
        job_id, state, left, start, reason = row.groups()
        status = replace(_status(state, left, reason), job_id=job_id, state=state)
        if not status.waiting:
            return status
        start_time = None if start in ("N/A", "Unknown") else re.sub(r"(?<=[0-9])T", " ", start)
        return replace(
            status,
            reason=None if reason == "None" else reason,
            start_time=start_time,
            exceeds_limits=bool(re.match(_BEYOND_LIMITS, reason)),
        )


def _status(state: str, left: str = "", reason: str = "") -> JobStatus:
    seconds = parse_duration(left) if state in _LIVE_STATES else None
    end_time = None if seconds is None else time.time() + seconds
    cause = _CAUSES.get("TIMEOUT" if (state, reason) == ("COMPLETING", "TimeLimit") else state)
    return JobStatus(state in _LIVE_STATES, end_time, _WAITING_STATES.get(state), cause)


def _squeue(job_id: str, environ: Mapping[str, str], *flags: str) -> Answer | None:
    return ask(["squeue", "--noheader", f"--jobs={job_id}", *flags], Slurm().unfiltered(environ))


def _details(job: Allocation, environ: Mapping[str, str]) -> str:
    answer = ask(["scontrol", "--details", "show", "job", job.job_id], environ) if job.job_id else None
    return answer.out if answer and answer.ok else ""


def _parse_gpus(details: str) -> dict[str, int]:
    counts = {}
    for nodes, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.*?GRES=(\S*)", details, re.MULTILINE):
        entries = re.sub(r"\(CNT:([0-9]+)\)", r":\1", gres)
        entries = re.sub(r"\([^)]*\)", "", entries)
        count = sum(int(number) for number in re.findall(r"(?:^|,)gpu(?::[^:,]+)?:([0-9]+)(?=,|$)", entries))
        counts.update(dict.fromkeys(expand_hostlist(nodes), count))
    return counts
