"""What Slurm says of its nodes' GPUs: how many a job has, and how many CPUs there are for each."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ezpz_nb.job.hosts.hostlist import expand_hostlist
from ezpz_nb.job.schedulers.base import CPUS_PER_GPU
from ezpz_nb.system.programs import ask


def choose_cpus_per_gpu(partition: str | None, environ: Mapping[str, str]) -> int | None:
    """Return no more than every GPU node of the partition has. Return None if Slurm has a default."""
    environ = {name: value for name, value in environ.items() if not name.startswith("SINFO_")}

    def lines(*command: str) -> list[str]:
        answer = ask(command, environ)
        return answer.out.splitlines() if answer and answer.ok else []

    names = set(partition.split(",")) if partition else set()
    cpus_per_gpu = CPUS_PER_GPU
    for row in lines("sinfo", "--noheader", "--exact", "--format=%P|%c|%G"):
        name, cpus, gres = [*row.split("|", 2), "", ""][:3]
        if not partition and name.endswith("*"):  # the default partition
            names.add(name[:-1])
        if name.rstrip("*") in names and cpus.isdecimal() and (gpus := _count_gpus(gres)):
            cpus_per_gpu = min(cpus_per_gpu, max(1, int(cpus) // gpus))
    settings = lines("scontrol", "show", "config")
    for name in names:
        settings += lines("scontrol", "show", "partition", name)
    return None if any("defcpupergpu=" in line.lower() for line in settings) else cpus_per_gpu


def gpus_by_host(details: str) -> dict[str, int]:
    """Return each host's GPU count, from the output of `scontrol --details show job`."""
    counts = {}
    for nodes, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.*?GRES=(\S*)", details, re.MULTILINE):
        counts.update(dict.fromkeys(expand_hostlist(nodes), _count_gpus(gres)))
    return counts


def _count_gpus(gres: str) -> int:
    """Add up GRES entries such as `gpu:a100:4(IDX:0-3)` or `gpu(CNT:4)`."""
    entries = re.sub(r"\(CNT:([0-9]+)\)", r":\1", gres.strip())
    entries = re.sub(r"\([^)]*\)", "", entries)
    return sum(int(number) for number in re.findall(r"(?:^|,)gpu(?::[^:,]+)?:([0-9]+)(?=,|$)", entries))
