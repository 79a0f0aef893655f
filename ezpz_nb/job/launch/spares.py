"""`--spare-nodes`: chooses the hosts that get ranks, and leaves the others to stand in for lost ones."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostfile import parse_hosts
from ezpz_nb.job.hosts.hostlist import name_hosts
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.system.processes import end_process_tree

_ANSWER_SECONDS = 10.0
_MOST_AT_ONCE = 32


def without_spares(
    allocation: Allocation, spares: int, answers: Callable[[str], bool]
) -> tuple[Allocation, str]:
    """Return the allocation with the first hosts that answer, and a line that says what was left out."""
    hosts = allocation.hosts
    needed = len(hosts) - spares
    if needed < 1:
        raise UsageError(
            f"--spare-nodes {spares} leaves no node for the ranks, since {allocation} has {len(hosts)}: "
            "ask for more nodes, or for fewer spares."
        )
    chosen: list[str] = []
    untried = list(hosts)
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        while untried and len(chosen) < needed:
            tried, untried = untried[: needed - len(chosen)], untried[needed - len(chosen) :]
            chosen += [host for host, is_alive in zip(tried, pool.map(answers, tried)) if is_alive]
    lost = [host for host in hosts if host not in chosen and host not in untried]
    if len(chosen) < needed:
        raise StartError(
            f"No program can be started on {name_hosts(lost)}, and --spare-nodes {spares} does not make up "
            "for that: get a new job."
        )
    notes = [f"No program can be started on {name_hosts(lost)}, so a spare stands in."] if lost else []
    notes.append(f"Spare: {name_hosts(untried)}." if untried else "No spare node is left.")
    narrowed = allocation.narrowed_to(parse_hosts(",".join(chosen)), allocation.source)
    assert narrowed
    slots = tuple(count for host, count in zip(hosts, allocation.slots) if host in chosen)
    return replace(narrowed, slots=slots, job_hosts=allocation.job_hosts or hosts), " ".join(notes)


def succeeds(argv: Sequence[str], env: dict[str, str]) -> bool:
    """Whether a launcher's command ends well, and soon."""
    nothing = subprocess.DEVNULL
    with subprocess.Popen(argv, env=env, stdin=nothing, stdout=nothing, stderr=nothing) as process:
        try:
            return process.wait(_ANSWER_SECONDS) == 0
        except subprocess.TimeoutExpired:
            end_process_tree(process.pid, grace=0.5)
            return False
