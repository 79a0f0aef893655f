"""ezpz's functions that describe the current job and write hostfiles."""

from __future__ import annotations

import hashlib
import os
import shlex
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Union

from ezpz_nb.job.discovery import find_allocation
from ezpz_nb.job.hosts.hostfile import read_hostfile
from ezpz_nb.job.hosts.hostlist import check_host
from ezpz_nb.job.launch.environment import launcher_rank
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.launch.plan import LaunchPlan, plan_launch
from ezpz_nb.job.schedulers import SCHEDULERS, pbs, scheduler_of, slurm
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import state_folder, state_home, write_whole

PathLike = Union[str, os.PathLike[str]]
_PBS = pbs.Pbs()


def get_scheduler() -> str:
    """Return `SLURM`, `PBS`, `COBALT` or `LSF` in a job, and `UNKNOWN` outside one."""
    for scheduler in SCHEDULERS:
        if scheduler.in_job(os.environ):
            return scheduler.name.upper()
    try:
        return (find_allocation().scheduler or "unknown").upper()
    except UsageError:  # the loaded job has finished
        return "UNKNOWN"


def get_nodes_from_hostfile(hostfile: PathLike) -> list[str]:
    """Return the distinct hosts, in order."""
    return list(read_hostfile(hostfile).names)


def get_hostfile_with_fallback(hostfile: PathLike | None = None) -> Path:
    """Return the given file, else the scheduler's, else a private one of the job's hosts or this machine."""
    if hostfile is not None:
        read_hostfile(hostfile)
        return Path(hostfile)
    allocation = find_allocation()
    scheduler = scheduler_of(allocation)
    nodefile = scheduler.nodefile(allocation, os.environ)
    if nodefile and scheduler.nodefile_is_hostfile:
        return Path(nodefile)
    return _write_hosts(allocation.hosts, None)


def make_hostfile_from_slurm_env(outfile: PathLike | None = None) -> Path:
    allocation = slurm.Slurm().find_job(os.environ)
    if allocation is None:
        raise UsageError("SLURM_JOB_NODELIST is not set: call this inside salloc, sbatch or srun.")
    return _write_hosts(allocation.hosts, outfile)


def write_hostfile_from_list_of_hosts(
    hosts: Iterable[str], hostfile: PathLike | None = None, rank_zero_only: bool = False
) -> Path:
    """Write one host a line, by default to a private file. Ranks may all call it at once."""
    if isinstance(hosts, str):
        hosts = [hosts]
    names = [check_host(name) for name in hosts]
    if not names:
        raise UsageError("The list of hosts is empty: name at least one.")
    if rank_zero_only and hostfile is not None and not _is_rank_zero():
        return Path(hostfile)
    return _write_hosts(names, hostfile)


def write_localhost_to_hostfile(hostfile: PathLike | None = None) -> Path:
    """Write this machine's name. Only rank 0 writes to a file that is named."""
    return write_hostfile_from_list_of_hosts([socket.gethostname()], hostfile, rank_zero_only=True)


def get_running_jobs_from_qstat() -> list[int]:
    return [pbs.job_number(job.id) for job in pbs.running_jobs(os.environ)]


def get_pbs_jobid_from_qstat() -> int:
    """Return the number of the job in PBS_JOBID, else of the one job of yours that holds this host."""
    return pbs.job_number(os.environ.get(_PBS.job_id_variable) or pbs.job_on_this_host(os.environ).id)


def get_pbs_nodefile_from_qstat() -> Path:
    """Return PBS_NODEFILE where it exists, else a private file of the hosts that qstat lists."""
    nodefile = os.environ.get(_PBS.nodefile_variable)
    if nodefile and os.path.exists(nodefile):
        return Path(nodefile)
    job = _PBS.find_job(os.environ) if os.environ.get(_PBS.job_id_variable) else None
    return _write_hosts((job or pbs.job_on_this_host(os.environ)).hosts, None)


def get_pbs_launch_cmd(
    ngpus: int | None = None,
    nhosts: int | None = None,
    ngpu_per_host: int | None = None,
    hostfile: PathLike | None = None,
) -> str:
    """Return the launcher's command for `ngpus` ranks, ready for a program to be added."""
    return shlex.join(_plan(ngpus, nhosts, ngpu_per_host, hostfile).commands[0].argv)


def get_pbs_launch_info(hostfile: PathLike | None = None) -> dict[str, str]:
    plan = _plan(None, None, None, hostfile)
    return {
        "HOSTFILE": str(get_hostfile_with_fallback(hostfile)),
        "HOSTS": f"[{', '.join(plan.hosts)}]",
        "NHOSTS": str(len(plan.hosts)),
        "NGPU_PER_HOST": str(max(plan.ranks_per_host)),
        "NGPUS": str(plan.world_size),
        "NGPUS_AVAILABLE": str(sum(plan.allocation.devices)),
        "WORLD_SIZE_TOTAL": str(plan.world_size),
        "MACHINE": plan.machine.name if plan.machine else socket.gethostname(),
        "LAUNCH_CMD": shlex.join(plan.commands[0].argv),
    }


def get_pbs_env(hostfile: PathLike | None = None, *, verbose: bool | None = None) -> dict[str, str]:
    """Return the PBS_* variables, and in a job or with a hostfile the launch information too.

    With `verbose`, rank 0 prints them.
    """
    variables = _PBS.job_variables(os.environ)
    if hostfile is not None or get_scheduler() == _PBS.name.upper():
        variables.update(get_pbs_launch_info(hostfile))
    if verbose and _is_rank_zero():
        lines = [f"  {name}={value}" for name, value in variables.items()]
        print("[pbs_env]:", *lines, sep="\n", flush=True)
    return variables


def _is_rank_zero() -> bool:
    """A process that no launcher started counts as rank 0."""
    return launcher_rank(os.environ) in (None, 0)


def _plan(
    ngpus: int | None, nhosts: int | None, per_host: int | None, hostfile: PathLike | None
) -> LaunchPlan:
    options = LaunchOptions(n=ngpus, ppn=per_host, hostfile=None if hostfile is None else os.fspath(hostfile))
    hosts = find_allocation(options).hosts
    if nhosts is not None:
        if not 1 <= nhosts <= len(hosts):
            raise UsageError(
                f"nhosts is {nhosts}, and there are {len(hosts)} hosts: choose 1 to {len(hosts)}."
            )
        if ngpus and per_host and ngpus != nhosts * per_host:
            raise UsageError(
                f"ngpus={ngpus} is not nhosts={nhosts} times ngpu_per_host={per_host}: drop one."
            )
        options = LaunchOptions(n=ngpus, ppn=per_host, hosts=",".join(hosts[:nhosts]))
    # The launcher's hostfile must outlast this call. Naming its folder by its contents lets calls reuse it.
    contents = [text for _, text in plan_launch(options, [], state_home()).files]
    plan = plan_launch(options, [], state_home() / "hostfiles" / _digest("".join(contents)))
    if plan.launcher is None:
        raise UsageError("There is no MPI launcher to name: load an MPI module, or use `ezpz-nb launch`.")
    if plan.files:
        state_folder("hostfiles")
        plan.write_files()
    return plan


def _write_hosts(hosts: Sequence[str], path: PathLike | None) -> Path:
    text = "".join(f"{host}\n" for host in hosts)
    if path is None:
        return write_whole(state_folder("hostfiles") / f"{_digest(text)}.txt", text)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_whole(Path(path).resolve(), text)
    return Path(path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
