"""Fits a request for a job to the site, and refuses a job that would only fail after its wait."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ezpz_nb.job.launch.choice import INSTALL_MPI
from ezpz_nb.job.launch.mpi import MpiNotFound, find_library
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.machines import Machine
from ezpz_nb.job.schedulers.base import BatchScheduler, JobSpec
from ezpz_nb.job.schedulers.queues import queues_for
from ezpz_nb.job.schedulers.request import JobRequest, split_flags
from ezpz_nb.protocol.errors import UsageError


def fit_to_site(spec: JobSpec, site: Machine, scheduler: BatchScheduler, jobs: int) -> list[JobSpec]:
    """Return the job with the site's defaults, once for each queue that takes it, the best first.

    `jobs` is the number of such jobs that will be in the queue together.
    """
    where = f"A directive of {site.name} in machines.json"
    site_flags = [
        split_flags(line.strip().removeprefix(scheduler.directive), where) for line in site.directives
    ]
    request = replace(
        spec.request,
        account=spec.request.account or site.account,
        queue=spec.request.queue or site.queue,
        gpus_per_node=spec.request.gpus_per_node or site.gpus_per_node or None,
    )
    spec = replace(
        spec,
        request=request,
        tasks_per_node=spec.tasks_per_node or request.gpus_per_node,
        site_flags=site_flags,
        cpus_per_gpu=site.cpus_per_gpu,
        queue_flag=site.queue_flag,
        whole_nodes=bool(site.whole_nodes),
    )
    if site.needs_account and not scheduler.chosen_value(spec, scheduler.account_option):
        raise UsageError(f"{site.name} charges every job to a project: add --account PROJECT.")
    if not site.queues:
        return [spec]

    own = scheduler.merge([request.scheduler_args])
    name = scheduler.chosen_value(spec, site.queue_flag or scheduler.queue_option)
    if any(option in own for option in scheduler.size_options):
        # The job's size is not that of the request, so the scheduler alone can say whether it fits.
        return [replace(spec, counts_gpus=any(each.gpu_counts for each in site.queues if each.name == name))]
    return [
        replace(spec, request=replace(request, queue=queue.name), counts_gpus=bool(queue.gpu_counts))
        for queue in queues_for(request, jobs, name, site.name, site.queues)
    ]


def require_mpi(
    request: JobRequest, launch: LaunchOptions, site: Machine, environ: Mapping[str, str]
) -> None:
    """Raise if the job's ranks will need MPI, and the environment that the job inherits has none."""
    hosts = request.nodes
    if launch.n:
        hosts = min(hosts, math.ceil(launch.n / (launch.ppn or 1)))
    if launch.launcher == "none":
        if hosts > 1:
            raise UsageError("--launcher none starts ranks on one node only: drop it, or give --nodes 1.")
        return
    if (hosts == 1 and not launch.launcher) or site.setup:  # the site's commands may load an MPI
        return
    try:
        find_library({**environ, **dict(launch.env)})
    except MpiNotFound as reason:
        if not reason.may_load_elsewhere:
            need = f"A job on {hosts} nodes" if hosts > 1 else f"--launcher {launch.launcher}"
            raise UsageError(
                f"{need} needs MPI, which mpi4py could not load ({reason}), so no job was submitted: "
                f'{INSTALL_MPI}. If only the compute nodes have an MPI, load it with a "setup" command '
                "in machines.json."
            ) from None
