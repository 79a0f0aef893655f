"""How many ranks go on each host."""

from __future__ import annotations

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
class Layout:
    hosts: tuple[str, ...]
    ranks: tuple[int, ...]  # on each host; consecutive ranks share a host
    device: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return sum(self.ranks)

    @property
    def is_even(self) -> bool:
        return len(set(self.ranks)) == 1

    @property
    def rank_hosts(self) -> tuple[str, ...]:
        return tuple(host for host, count in zip(self.hosts, self.ranks) for _ in range(count))

    def in_order_of(self, hosts: Sequence[str]) -> Layout:
        ranks = dict(zip(self.hosts, self.ranks))
        ordered = tuple(host for host in hosts if host in ranks)
        return replace(self, hosts=ordered, ranks=tuple(ranks[host] for host in ordered))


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
        count = 0  # a login node says nothing about the job's nodes
    else:
        count = resources.count_devices(environ)
    return replace(allocation, devices=(count,) * len(allocation.hosts))


def lay_out(options: LaunchOptions, allocation: Allocation, device: str | None) -> Layout:
    """`allocation.devices` must be filled in, unless the ranks are to use none."""
    devices = allocation.devices if any(allocation.devices) else ()
    ranks = _ranks(options, allocation, devices)
    notes = []
    for host, count, present in zip(allocation.hosts, ranks, devices):
        if count <= present:
            continue
        if device is None and devices == (1,) and allocation.scheduler is None:  # -n 2 suits any laptop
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
    used = [(host, count) for host, count in zip(allocation.hosts, ranks) if count]
    return Layout(tuple(host for host, _ in used), tuple(count for _, count in used), device, tuple(notes))


def check_memory(ranks: int) -> None:
    available = resources.available_memory()
    if ranks * BYTES_PER_RANK > available:
        most = available // BYTES_PER_RANK
        remedy = f"start at most {most}" if most else "free some memory first"
        raise UsageError(
            f"{ranks:,} ranks need about {ranks * BYTES_PER_RANK / 1e9:,.1f} GB of memory "
            f"and this machine has {available / 1e9:,.1f} GB free: {remedy}."
        )


def _ranks(options: LaunchOptions, allocation: Allocation, devices: Sequence[int]) -> list[int]:
    hosts = len(allocation.hosts)
    n, ppn = options.n, options.ppn
    if ppn and n:
        if n > ppn * hosts:
            raise UsageError(
                f"-n {n} at --ppn {ppn} needs {-(-n // ppn)} hosts, and {allocation} has {hosts}: "
                "lower -n or raise --ppn."
            )
        return [max(0, min(ppn, n - ppn * index)) for index in range(hosts)]
    if ppn:
        return [ppn] * hosts
    named = options.hosts is not None or options.hostfile is not None
    if devices:
        room = list(map(min, devices, allocation.slots)) if named and allocation.slots else list(devices)
    else:
        room = list(allocation.slots) or [min(CPU_RANKS_PER_HOST, cpus) for cpus in allocation.cpus]
        room = room or [CPU_RANKS_PER_HOST] * hosts
    if n and devices and n > sum(room):
        room = list(devices)
    return _spread(n, room) if n else room


def _spread(n: int, room: Sequence[int]) -> list[int]:
    """Share ranks evenly, and go beyond a host's room only when all are full."""
    if n >= sum(room):
        each, extra = divmod(n - sum(room), len(room))
        return [count + each + (index < extra) for index, count in enumerate(room)]
    ranks = [0] * len(room)
    while n:
        for index in [index for index, count in enumerate(room) if ranks[index] < count][:n]:
            ranks[index] += 1
            n -= 1
    return ranks
