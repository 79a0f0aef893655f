"""Decides how many ranks go on each host."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ezpz_nb.job.hosts import resources
from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostlist import name_hosts
from ezpz_nb.job.hosts.network import is_this_host
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.machines import Machine
from ezpz_nb.job.schedulers import scheduler_of
from ezpz_nb.protocol.errors import UsageError

BYTES_PER_RANK = 300 * 10**6  # Python with torch imported
CPU_RANKS_PER_HOST = 2


@dataclass(frozen=True)
class RankDistribution:
    hosts: tuple[str, ...]
    ranks_per_host: tuple[int, ...]  # consecutive ranks share a host
    device: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_host)

    @property
    def is_even(self) -> bool:
        return len(set(self.ranks_per_host)) == 1

    @property
    def rank_hosts(self) -> tuple[str, ...]:
        """The host of each rank."""
        hosts: list[str] = []
        for host, count in zip(self.hosts, self.ranks_per_host):
            hosts += [host] * count
        return tuple(hosts)

    @property
    def ranks_by_host(self) -> dict[str, int]:
        return dict(zip(self.hosts, self.ranks_per_host))

    def in_order_of(self, hosts: Sequence[str]) -> RankDistribution:
        ranks = self.ranks_by_host
        ordered = tuple(host for host in hosts if host in ranks)
        return replace(self, hosts=ordered, ranks_per_host=tuple(ranks[host] for host in ordered))


def with_devices(allocation: Allocation, machine: Machine | None, environ: Mapping[str, str]) -> Allocation:
    """Fill in the accelerators on each host. Hosts that nothing describes are taken to be like this one."""
    if override := environ.get("NGPU_PER_HOST", "").strip():
        if not override.isdecimal():
            raise UsageError(f"NGPU_PER_HOST is {override!r}: set it to a whole number, or unset it.")
        return replace(allocation, devices=(int(override),) * len(allocation.hosts))
    if counts := scheduler_of(allocation).count_gpus(allocation, environ):
        return replace(allocation, devices=counts, slurm_gives_gpus=True)
    if machine and machine.devices_per_node is not None:
        visible = resources.count_visible(environ)
        count = machine.devices_per_node if visible is None else min(visible, machine.devices_per_node)
    elif allocation.scheduler and not any(map(is_this_host, allocation.job_hosts or allocation.hosts)):
        count = 0  # this is a login node, whose devices may differ from those of the job's nodes
    else:
        count = resources.count_devices(environ)
    return replace(allocation, devices=(count,) * len(allocation.hosts))


def distribute_ranks(options: LaunchOptions, allocation: Allocation, device: str | None) -> RankDistribution:
    """Place the ranks on the hosts. Unless they are to use the CPU, call `with_devices` first."""
    devices = allocation.devices if any(allocation.devices) else ()
    ranks_per_host = _count_ranks(options, allocation, devices)
    is_personal_machine_with_one_gpu = devices == (1,) and allocation.scheduler is None
    notes = []
    for host, count, present in zip(allocation.hosts, ranks_per_host, devices):
        if count <= present:
            continue
        if device is None and is_personal_machine_with_one_gpu:  # so that `-n 2` works on any laptop
            device = "cpu"
            notes.append(f"{count} ranks cannot share one GPU: using the CPU (-n 1 uses the GPU).")
        else:
            raise UsageError(
                f"{count} ranks on {host} would need {count} devices, and it has {present}: "
                "ask for fewer, or add --device cpu."
            )
    if idle := [host for host, count in zip(allocation.hosts, devices) if not count]:
        notes.append(
            f"No rank runs on {name_hosts(idle)}, where the job has no GPU (--device cpu uses all hosts)."
        )
    used = {host: count for host, count in zip(allocation.hosts, ranks_per_host) if count}
    return RankDistribution(tuple(used), tuple(used.values()), device, tuple(notes))


def check_memory(ranks: int) -> None:
    available = resources.available_memory()
    if ranks * BYTES_PER_RANK > available:
        most = available // BYTES_PER_RANK
        remedy = f"start at most {most}" if most else "free some memory first"
        raise UsageError(
            f"{ranks:,} ranks need about {ranks * BYTES_PER_RANK / 1e9:,.1f} GB of memory "
            f"and this machine has {available / 1e9:,.1f} GB free: {remedy}."
        )


def _count_ranks(options: LaunchOptions, allocation: Allocation, devices: Sequence[int]) -> list[int]:
    hosts = len(allocation.hosts)
    n = options.n
    ppn = options.ppn
    if ppn and n:
        if n > ppn * hosts:
            raise UsageError(
                f"-n {n} at --ppn {ppn} needs {math.ceil(n / ppn)} hosts, and {allocation} has {hosts}: "
                "lower -n or raise --ppn."
            )
        return [max(0, min(ppn, n - ppn * index)) for index in range(hosts)]
    if ppn:
        return [ppn] * hosts
    capacity = _capacity(options, allocation, devices)
    if not n:
        return capacity
    if devices and n > sum(capacity):  # a hostfile's slots are too few, so use every device
        capacity = list(devices)
    return _spread(n, capacity)


def _capacity(options: LaunchOptions, allocation: Allocation, devices: Sequence[int]) -> list[int]:
    """Return how many ranks each host gets when the user gives neither -n nor --ppn."""
    if devices:
        user_named_hosts = options.hosts is not None or options.hostfile is not None
        if user_named_hosts and allocation.slots:
            return [min(present, slots) for present, slots in zip(devices, allocation.slots)]
        return list(devices)
    if allocation.slots:
        return list(allocation.slots)
    if allocation.cpus:
        return [min(CPU_RANKS_PER_HOST, cpus) for cpus in allocation.cpus]
    return [CPU_RANKS_PER_HOST] * len(allocation.hosts)


def _spread(n: int, capacity: Sequence[int]) -> list[int]:
    """Share `n` ranks out evenly. A host gets more than its capacity only when all hosts are full."""
    if n >= sum(capacity):
        extra_each, remainder = divmod(n - sum(capacity), len(capacity))
        ranks = [count + extra_each for count in capacity]
        for index in range(remainder):
            ranks[index] += 1
        return ranks
    ranks = [0] * len(capacity)
    while n:
        not_full = [index for index, count in enumerate(capacity) if ranks[index] < count]
        for index in not_full[:n]:
            ranks[index] += 1
            n -= 1
    return ranks
