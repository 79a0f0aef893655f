"""Slurm. Reads a job's nodes, resources and state, and writes the directives that request a job."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import (
    CANCELLED,
    NODE_FAILED,
    OUT_OF_MEMORY,
    PREEMPTED,
    TIME_LIMIT,
    Allocation,
    JobStatus,
)
from ezpz_nb.job.hosts.hostlist import expand_counts, expand_hostlist
from ezpz_nb.job.schedulers.base import PLAIN_WORD, QUEUE_SECONDS, BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.options import Option
from ezpz_nb.job.schedulers.slurm_gpus import choose_cpus_per_gpu, gpus_by_host
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ProgramOutput, ask, parse_duration

# Step ids from here up are the batch, extern and interactive steps. They see the job's own task counts.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_JOB_NAMES = ("SLURM_JOBID", "SLURM_NODELIST", "SLURM_NETWORK", "SLURM_WORKING_CLUSTER", "SLURM_HET_SIZE")
_FILTERS = ("SQUEUE_", "SCANCEL_")  # a user's SQUEUE_PARTITION, say, would hide the job
# With the prefix SBATCH_, these environment variables would override the script's directives.
_SET_BY_US = ("TIMELIMIT", "JOB_NAME", "OUTPUT", "ERROR", "EXPORT", "REQUEUE", "WAIT", "ARRAY_INX")
# Unless a site enforces its limits at submission, such a job is accepted and waits for ever.
_BEYOND_LIMITS = r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|\w+PerJob"
_LONG_NAMES = {
    "-A": "--account",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-d": "--dependency",
    "-G": "--gpus",
    "-J": "--job-name",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-s": "--oversubscribe",
    "-t": "--time",
}
_LIVE_STATES = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING")
_WAITING_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"), "pending"),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), "suspended"),
}
_CAUSES = {
    "CANCELLED": CANCELLED,
    "TIMEOUT": TIME_LIMIT,
    "PREEMPTED": PREEMPTED,
    "NODE_FAIL": NODE_FAILED,
    "OUT_OF_MEMORY": OUT_OF_MEMORY,
}
_LAST_MESSAGE = re.compile(r"(?i)\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO ([^*]*?))? \*\*\*")
_DUE_TO = {"TIME LIMIT": TIME_LIMIT, "PREEMPTION": PREEMPTED, "NODE FAILURE": NODE_FAILED}


class Slurm(BatchScheduler):
    name = "slurm"
    interactive_command = "salloc"
    launcher = "srun"
    job_id_variable = "SLURM_JOB_ID"
    other_job_variables = ("SLURM_JOBID", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    variable_prefixes = ("SLURM_JOB_", "SLURM_CONF", "SLURM_SUBMIT_", "SLURM_ARRAY_", "SLURM_CLUSTER")
    gpu_variables = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
    batch_command = ("sbatch", "--parsable")
    cancel_command = "scancel"
    directive = "#SBATCH"
    account_option = "--account"
    queue_option = "--partition"
    size_options = ("--nodes", "--time")
    too_many_jobs = "MaxSubmitJob"
    leaving_states = ("COMPLETING",)

    def find_job(self, environ: Mapping[str, str]) -> Allocation | None:
        job_id = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")
        if len(self.components(environ)) > 1:
            return self._find_heterogeneous(environ)
        nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
        source = "SLURM_JOB_NODELIST"
        if job_id and not nodelist:  # an ssh session adopted into a job has the id alone
            answer = _squeue(job_id, environ, "--format=%N")
            if not (answer and answer.ok and answer.out.strip()):
                status = self.status(job_id, environ)
                if status.waiting:
                    raise UsageError(
                        f"Slurm job {job_id} {status}, and has no nodes yet: wait until it runs."
                    )
                raise UsageError(
                    f"SLURM_JOB_ID is {job_id}, but squeue lists no nodes for it: unset it, or give --hosts."
                )
            nodelist = answer.out
            source = "squeue"
        hosts = tuple(dict.fromkeys(expand_hostlist(nodelist or "")))
        if not hosts:
            return None

        def per_host(name: str) -> tuple[int, ...]:
            counts = expand_counts(environ[name]) if environ.get(name) else ()
            return counts if len(counts) == len(hosts) else ()

        # Without a request for tasks, Slurm fills SLURM_TASKS_PER_NODE with the numbers of CPUs.
        requests_tasks = "SLURM_NTASKS" in environ or "SLURM_NTASKS_PER_NODE" in environ
        step = environ.get("SLURM_STEP_ID", "")
        in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
        return Allocation(
            hosts,
            self.name,
            job_id,
            source,
            slots=per_host("SLURM_TASKS_PER_NODE") if requests_tasks and not in_step else (),
            cpus=per_host("SLURM_JOB_CPUS_PER_NODE"),
            in_step=in_step,
        )

    def _find_heterogeneous(self, environ: Mapping[str, str]) -> Allocation:
        """Join the components of a heterogeneous job. Each has a job's usual variables, with a suffix."""
        components = []
        for index in range(len(self.components(environ))):
            suffix = f"_HET_GROUP_{index}"
            own = {name.removesuffix(suffix): environ[name] for name in environ if name.endswith(suffix)}
            if component := self.find_job({"SLURM_STEP_ID": environ.get("SLURM_STEP_ID", ""), **own}):
                components.append(component)
        hosts = tuple(dict.fromkeys(host for component in components for host in component.hosts))

        def join(counts_by_component: list[tuple[int, ...]]) -> tuple[int, ...]:
            if not all(counts_by_component):
                return ()
            by_host: dict[str, int] = {}
            for component, counts in zip(components, counts_by_component):
                for host, count in zip(component.hosts, counts):
                    by_host.setdefault(host, count)  # a host in several components counts in its first
            return tuple(by_host[host] for host in hosts)

        return replace(
            components[0],
            hosts=hosts,
            job_id=components[0].job_id or environ.get("SLURM_JOB_ID"),
            source="SLURM_JOB_NODELIST_HET_GROUP_*",
            slots=join([component.slots for component in components]),
            cpus=join([component.cpus for component in components]),
        )

    def job_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        names = {*super().job_variables(environ), *_JOB_NAMES}
        names.discard("SLURM_JOB_NUM_NODES")  # srun would read it as --nodes
        return {name: environ[name] for name in sorted(names) if name in environ}

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        answer = _squeue(job_id, environ, "--states=all", "--format=%T %L %r") if job_id else None
        if answer and "Invalid job id" in answer.err:
            return JobStatus(running=False)
        if answer and answer.ok:
            first_line = answer.out.strip().partition("\n")[0]
            return _status(*first_line.split(" ", 2))
        end = environ.get("SLURM_JOB_END_TIME", "")
        return JobStatus(end_time=float(end) if end.isdecimal() and int(end) else None)

    def count_gpus(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        """Ask scontrol before reading the variables, which inside a step may show only some of the GPUs."""
        counts = gpus_by_host(_details(job, environ))
        if counts:
            return tuple(counts.get(host, 0) for host in job.hosts) if any(counts.values()) else ()
        for name in ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"):
            # The value looks like `4`, `a100:4` or `a100:2,h100:1`.
            numbers = re.findall(r"(?:^|[:,])([0-9]+)(?=,|$)", environ.get(name, ""))
            if count := sum(map(int, numbers)):
                return (count,) * len(job.hosts)
        return ()

    def tasks_per_node(self, job: Allocation, environ: Mapping[str, str]) -> tuple[int, ...]:
        details = _details(job, environ)
        if details:
            by_host = {}
            for nodes, count in re.findall(r"(?s)\sNodeList=(\S+).*?NtasksPerN:B:S:C=([0-9]+)", details):
                by_host.update(dict.fromkeys(expand_hostlist(nodes), int(count)))
            counts = tuple(by_host.get(host, 0) for host in job.hosts)
        else:
            variable = environ.get("SLURM_NTASKS_PER_NODE", "")
            counts = (int(variable),) * len(job.hosts) if variable.isdecimal() else ()
        return counts if all(counts) else ()

    def components(self, environ: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
        found: list[tuple[str, ...]] = []
        while nodelist := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(found)}"):
            found.append(tuple(expand_hostlist(nodelist)))
        return tuple(found)

    def read_option(self, words: tuple[str, ...]) -> list[Option]:
        flag, *values = words
        name, attached = flag.partition("=")[::2] if flag.startswith("--") else (flag[:2], flag[2:])
        return [Option(_LONG_NAMES.get(name, name), attached or " ".join(values), words)]

    def default_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        """By default, Slurm may give a job one CPU for each task, and none of a node's GPUs."""
        if _has(given, "--cpus", "--mincpus", "--exclusive") or os.environ.get("SBATCH_CPUS_PER_GPU"):
            return []
        gpus = spec.request.gpus_per_node
        if not gpus and not _has(given, "--gres", "--gpus", "--oversubscribe"):
            return [["--exclusive"]]
        has_gpu_gres = "--gres" in given and "gpu" in given["--gres"].value
        if not (gpus or has_gpu_gres or _has(given, "--gpus")):
            return []
        partition = self.chosen_value(spec, "--partition")
        cpus = spec.cpus_per_gpu or choose_cpus_per_gpu(partition, os.environ)
        if not cpus:
            return []
        if gpus and spec.tasks_per_node and not _has(given, "--ntasks"):
            return [[f"--cpus-per-task={max(1, gpus * cpus // spec.tasks_per_node)}"]]
        return [[f"--cpus-per-gpu={cpus}"]]

    def requested_flags(self, spec: JobSpec, given: Mapping[str, Option]) -> list[list[str]]:
        request = spec.request
        options = {
            "nodes": request.nodes,
            "time": request.walltime,
            "gpus-per-node": request.gpus_per_node,
            "ntasks-per-node": None if _has(given, "--ntasks") else spec.tasks_per_node,
        }
        return [[f"--{name}={value}"] for name, value in options.items() if value]

    def required_flags(self, spec: JobSpec) -> list[list[str]]:
        flags = []
        if spec.after_job_id:
            flags.append([f"--dependency=afterany:{spec.after_job_id}"])
        if spec.outlives_nodes:
            flags.append(["--no-kill"])
        output = spec.output.replace("%", "%%")  # sbatch expands patterns such as %j
        return [
            *flags,
            [f"--job-name={spec.name}"],
            [f"--output={output}"],
            ["--export=ALL"],
            ["--no-requeue"],
        ]

    def quote(self, word: str) -> str:
        if PLAIN_WORD.fullmatch(word) or not word.isprintable():
            return super().quote(word)
        escaped = word.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"'

    def submit_environment(self, environ: Mapping[str, str], spec: JobSpec) -> dict[str, str]:
        request = spec.request
        given = {
            "ACCOUNT": request.account,
            (spec.queue_flag or self.queue_option).lstrip("-").upper(): request.queue,
            "GPUS_PER_NODE": request.gpus_per_node,
        }
        overriding = {f"SBATCH_{name}" for name in _SET_BY_US}
        overriding.update(f"SBATCH_{name}" for name, value in given.items() if value)
        return {name: value for name, value in environ.items() if name not in overriding}

    def without_filters(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environ.items() if not name.startswith(_FILTERS)}

    def read_submission(self, output: str) -> tuple[str | None, dict[str, str]]:
        found = re.findall(r"(?m)^([0-9]+)(?:;(\S+))?\s*$", output)  # a site's wrapper may say more
        if not found:
            return None, {}
        job_id, cluster = found[-1]
        variables = {"SLURM_CLUSTERS": cluster} if cluster else {}
        return job_id, variables

    def look_up(self, name: str, environ: Mapping[str, str]) -> JobStatus:
        chosen = [f"--name={name}", f"--user={os.getuid()}", "--all", "--states=all"]
        command = ["squeue", "--noheader", *chosen, "--format=%i|%T|%L|%S|%r"]
        answer = ask(command, self.without_filters(environ), QUEUE_SECONDS)
        if not (answer and answer.ok):
            return JobStatus()
        row = re.search(r"(?m)^(\S+?)\|(.*?)\|(.*?)\|(.*?)\|(.*)$", answer.out)
        if not row:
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

    def cause_in_log(self, text: str) -> str | None:
        message = _LAST_MESSAGE.search(text)
        if not message:
            return None
        return next((cause for words, cause in _DUE_TO.items() if words in (message[1] or "")), CANCELLED)


def _has(options: Mapping[str, Option], *beginnings: str) -> bool:
    return any(name.startswith(beginnings) for name in options)


def _status(state: str, left: str = "", reason: str = "") -> JobStatus:
    seconds = parse_duration(left) if state in _LIVE_STATES else None
    end_time = None if seconds is None else time.time() + seconds
    timed_out = state == "COMPLETING" and reason == "TimeLimit"
    return JobStatus(
        running=state in _LIVE_STATES,
        end_time=end_time,
        waiting=_WAITING_STATES.get(state),
        cause=_CAUSES.get("TIMEOUT" if timed_out else state),
    )


def _squeue(job_id: str, environ: Mapping[str, str], *flags: str) -> ProgramOutput | None:
    return ask(["squeue", "--noheader", f"--jobs={job_id}", *flags], Slurm().without_filters(environ))


def _details(job: Allocation, environ: Mapping[str, str]) -> str:
    answer = ask(["scontrol", "--details", "show", "job", job.job_id], environ) if job.job_id else None
    return answer.out if answer and answer.ok else ""
