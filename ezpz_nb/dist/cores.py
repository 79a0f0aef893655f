"""Divides a node's cores among its ranks."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ezpz_nb.dist.devices import get_cpus_per_node


def cpu_mask() -> int:
    """The CPUs that this process may run on, one bit each."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(get_cpus_per_node())
    return sum(1 << cpu for cpu in cpus)


def thread_share(own_mask: int, node_masks: Sequence[int], node_limit: int) -> int:
    """Threads for one rank, so that the ranks of a node together fit its cores."""
    own_cpus = bin(own_mask).count("1")
    ranks_on_own_cpus = sum(1 for mask in node_masks if mask & own_mask)
    return max(1, min(own_cpus // ranks_on_own_cpus, node_limit // len(node_masks)))


def limit_threads(node_masks: Sequence[int]) -> None:
    import psutil
    import torch

    chosen = os.environ.get("OMP_NUM_THREADS")
    # PBS always sets the variable, to the CPUs of all the node's ranks together. So there it is only a limit.
    is_from_pbs = "PBS_JOBID" in os.environ and chosen == os.environ.get("NCPUS")
    if chosen and not is_from_pbs:
        return
    limit = psutil.cpu_count(logical=False) or get_cpus_per_node()
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limit = min(limit, math.ceil(quota / period))
    share = thread_share(cpu_mask(), node_masks, limit)
    torch.set_num_threads(min(share, int(chosen)) if chosen else share)
