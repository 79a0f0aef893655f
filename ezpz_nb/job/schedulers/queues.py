"""A site's queues and their limits, and which of them take a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError


@dataclass(frozen=True)
class Queue:
    """A queue whose time limit depends on the job's size is listed once for each size."""

    name: str
    min_nodes: int = 1
    max_nodes: int | None = None
    min_minutes: int = 0
    max_minutes: int | None = None
    max_jobs: int | None = None  # of one user, waiting and running together
    gpu_counts: tuple[int, ...] = ()  # if any: the queue gives out this many GPUs of one node, and no nodes
    only_by_name: bool = False  # it is never the default, for example because its jobs may be pre-empted

    def takes(self, request: JobRequest, jobs: int) -> bool:
        """Whether this many jobs of that size may be in the queue together."""
        if self.gpu_counts and (request.nodes > 1 or request.gpus_per_node not in self.gpu_counts):
            return False
        return (
            _is_within(request.nodes, self.min_nodes, self.max_nodes)
            and _is_within(request.seconds / 60, self.min_minutes, self.max_minutes)
            and _is_within(jobs, 1, self.max_jobs)
        )

    def __str__(self) -> str:
        if self.gpu_counts:
            limits = [f"--nodes 1 with --gpus-per-node {' or '.join(map(str, self.gpu_counts))}"]
        else:
            limits = [_describe_range(self.min_nodes, self.max_nodes, "nodes")]
        if self.min_minutes or self.max_minutes:
            limits.append(_describe_range(self.min_minutes, self.max_minutes, "minutes"))
        if self.max_jobs:
            limits.append("one job at a time" if self.max_jobs == 1 else f"{self.max_jobs} jobs at a time")
        if self.only_by_name:
            limits.append(f"only with --queue {self.name}")
        return f"{self.name}: {', '.join(limits)}"


def queues_for(
    request: JobRequest, jobs: int, name: str | None, site_name: str, queues: Sequence[Queue]
) -> list[Queue]:
    """Return the queues that take the jobs, best first, or raise. With a `name`, only that one is tried."""
    if name:
        candidates = [queue for queue in queues if queue.name == name] or [Queue(name)]
    else:
        candidates = [queue for queue in queues if not queue.only_by_name]
    if fitting := [queue for queue in candidates if queue.takes(request, jobs)]:
        return fitting
    refusal = f"The queue {name} of {site_name} does not take" if name else f"No queue of {site_name} takes"
    size = replace(request, queue=None)
    what = f"a job of {size}" if jobs == 1 else f"{jobs} jobs of {size}, which --requeue queues at once"
    remedy = f"Ask for what {'one of its queues' if name else 'one of them'} takes:"
    if others := [queue.name for queue in queues if queue.takes(request, jobs)]:
        remedy = f"Give --queue {others[0]}, or ask for what another queue takes:"
    lines = [f"{refusal} {what}. {remedy}", *(f"  {queue}" for queue in queues)]
    lines.append('If the site has changed these limits, give its "queues" in a machines.json of your own.')
    raise UsageError("\n".join(lines))


def _is_within(value: float, least: int, most: int | None) -> bool:
    return least <= value and (most is None or value <= most)


def _describe_range(least: int, most: int | None, unit: str) -> str:
    return f"{least} or more {unit}" if most is None else f"{least} to {most} {unit}"
