"""Each launcher's flags, variables and hostfile for one layout."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostlist import format_counts
from ezpz_nb.job.hosts.network import is_this_host
from ezpz_nb.job.hosts.resources import VISIBILITY_VARIABLES
from ezpz_nb.job.launch.layout import Layout
from ezpz_nb.job.launch.mpi import Installed
from ezpz_nb.job.schedulers import scheduler_of
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import which


@dataclass(frozen=True)
class Request:
    """All that a launcher's flags depend on."""

    launcher: Installed
    allocation: Allocation
    layout: Layout
    environ: Mapping[str, str]  # what the ranks are to have
    extra: tuple[str, ...]  # the user's own flags
    hostfile: str
    is_local: bool
    keep_survivors: bool
    interface: str
    address: str
    pmi: str | None = None
    cpu_bind: str | None = None
    scheduler_chose_gpus: bool = False
    parts: tuple[tuple[str, ...], ...] = ()  # the hosts of each part of a heterogeneous job

    @property
    def via_srun(self) -> bool:
        """Whether srun is the way to the job's hosts, for mpiexec's proxies too."""
        return scheduler_of(self.allocation).launcher == "srun"

    @property
    def has_srun(self) -> bool:
        """Inside a container, Slurm's variables are there and its programs are not."""
        return self.via_srun and which("srun", self.environ) is not None

    @property
    def gpus_per_node(self) -> int | None:
        """What a step must ask for to get all the job's GPUs, if one number says it."""
        held = dict(zip(self.allocation.hosts, self.allocation.devices))
        counts = {held[host] for host in self.layout.hosts} if self.allocation.slurm_gives_gpus else set()
        return counts.pop() if len(counts) == 1 else None

    @property
    def job_hosts(self) -> tuple[str, ...]:
        return self.allocation.job_hosts or self.allocation.hosts

    @property
    def in_job_order(self) -> bool:
        used = set(self.layout.hosts)
        return self.layout.hosts == tuple(host for host in self.job_hosts if host in used)

    def unless_given(self, flags: list[str], *names: str) -> list[str]:
        """Leave a setting to the user's flags where they have it, since some launchers refuse it twice."""
        given = {word.partition("=")[0].lstrip("-") for word in self.extra if word.startswith("-")}
        return [] if given & {flags[0].partition("=")[0].lstrip("-"), *names} else flags


@dataclass(frozen=True)
class Recipe:
    """The flags, changes to the environment and hostfiles with which a launcher meets a Request."""

    flags: list[str]
    env: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # text by path


def recipe_for(request: Request) -> Recipe:
    return _RECIPES[request.launcher.kind](request)


def _srun(request: Request) -> Recipe:
    job_id = request.allocation.job_id
    whole = request.unless_given([f"--mpi={request.pmi}"]) if request.pmi else []
    whole += ["--export=ALL", f"--kill-on-bad-exit={int(not request.keep_survivors)}"]
    whole += ["--no-kill", "--wait=0", "--input=none"] if request.keep_survivors else ["--input=0"]
    flags = [f"--jobid={job_id}"] if job_id else []
    files: dict[str, str] = {}
    steps = _parts_of(request)
    for index, (group, part) in enumerate(steps):
        placing, hostfile = _srun_placing(part)
        flags += [*group, *placing, *whole]
        files.update(_hostfile(part, hostfile))
        if index < len(steps) - 1:  # the last part's command serves them all
            flags += [*request.extra, ":"]
    return Recipe(flags, unset=_set_by_slurm(request), files=files)


def _parts_of(request: Request) -> list[tuple[list[str], Request]]:
    """Split a launch over the parts of a heterogeneous job, each with the flag that names it."""
    found, left = [], set(request.layout.hosts)
    for index, hosts in enumerate(request.parts):
        layout = request.layout.in_order_of([host for host in hosts if host in left])
        if layout.hosts:
            allocation = replace(request.allocation, job_hosts=hosts)
            part = replace(
                request, layout=layout, allocation=allocation, hostfile=f"{request.hostfile}{index}"
            )
            found.append(([f"--het-group={index}"], part))
        left -= set(hosts)
    return found or [([], request)]


def _srun_placing(request: Request) -> tuple[list[str], str | None]:
    layout, allocation = request.layout, request.allocation
    # --overlap shares the nodes with the step that the caller may be in. With no --cpus-per-task, the new
    # step has all of the job's CPUs, on every version of Slurm.
    flags = ["--overlap", f"--ntasks={layout.world_size}"]
    hostfile = None
    if layout.is_even and request.in_job_order:
        flags += [
            f"--nodes={len(layout.hosts)}",
            f"--ntasks-per-node={layout.ranks[0]}",
            "--distribution=block",
        ]
        if layout.hosts != request.job_hosts:
            hostfile = _lines(layout, "{host}")
    else:
        flags.append("--distribution=arbitrary")
        hostfile = _line_for_each_rank(layout)
    if hostfile:
        flags.append(f"--nodelist={request.hostfile}")
    cpus = dict(zip(allocation.hosts, allocation.cpus))
    if any(count > cpus.get(host, 0) for host, count in zip(layout.hosts, layout.ranks)):
        flags.append("--overcommit")
    if gpus := request.gpus_per_node:
        flags += request.unless_given([f"--gpus-per-node={gpus}"], "gpus", "G", "gpus-per-task", "gres")
    flags += request.unless_given([f"--cpu-bind={request.cpu_bind or 'none'}"])
    return flags, hostfile


def _hydra(request: Request) -> Recipe:
    layout = request.layout
    flags = ["-n", str(layout.world_size)]
    hostfile = None
    if request.is_local and not request.has_srun:
        flags += [*request.unless_given(["-launcher", "fork"], "bootstrap"), "-hosts", "localhost"]
    else:
        hostfile = _lines(layout, "{host}:{count}")
        flags += ["-f", request.hostfile]
        if request.via_srun:
            flags += request.unless_given(["-launcher", "slurm" if request.has_srun else "ssh"], "bootstrap")
        # The proxies call back to this address, and not to a name that may mean 127.0.1.1 or nothing.
        flags += request.unless_given(["-localhost", request.address], "iface")
    if request.keep_survivors:
        flags.append("-disable-auto-cleanup")
    return Recipe(flags, _inner_srun(request), _set_by_slurm(request), _hostfile(request, hostfile))


def _intel(request: Request) -> Recipe:
    flags = ["-n", str(request.layout.world_size), "-machinefile", request.hostfile]
    if not request.has_srun and (request.is_local or request.via_srun):
        flags += request.unless_given(["-bootstrap", "fork" if request.is_local else "ssh"], "launcher")
    if not request.is_local:
        flags += request.unless_given(["-iface", request.interface])
    if request.keep_survivors:
        flags.append("-disable-auto-cleanup")
    env = {**_inner_srun(request), "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}
    # Intel's wheel has no set-up script to say where its network providers are.
    providers = Path(str(request.launcher.path)).parents[1] / "lib" / "libfabric"
    if "FI_PROVIDER_PATH" not in request.environ and any(providers.glob("*-fi.so")):
        env["FI_PROVIDER_PATH"] = str(providers)
    unset = ("I_MPI_PMI_LIBRARY", *_set_by_slurm(request))
    return Recipe(flags, env, unset, _hostfile(request, _lines(request.layout, "{host}:{count}")))


def _open_mpi(request: Request) -> Recipe:
    layout, uses_prrte = request.layout, request.launcher.major >= 5
    flags = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    flags += ["-n", str(layout.world_size)]
    hostfile, mapping = None, "slot"
    if request.is_local and request.allocation.scheduler is None:
        flags += ["--host", f"localhost:{layout.world_size}"]
    else:
        flags += ["--hostfile", request.hostfile]
        # Open MPI fills the caller's host first, and a scheduler's hosts in the job's order.
        if layout.is_even and request.in_job_order and not any(map(is_this_host, layout.hosts[1:])):
            hostfile, mapping = _lines(layout, "{host} slots={count}"), f"ppr:{layout.ranks[0]}:node"
        else:
            hostfile, mapping = _line_for_each_rank(layout), "seq"
    flags += request.unless_given(["--map-by", f"{mapping}:OVERSUBSCRIBE"])
    flags += request.unless_given(["--bind-to", "none"])
    if request.keep_survivors:
        flags += ["--stdin", "none"]
        flags += ["--runtime-options", "recoverable"] if uses_prrte else ["--enable-recovery"]
    env = dict(_inner_srun(request))
    if "EZPZ_NB_INTERFACE" in request.environ and not request.is_local:
        daemons = "PRTE_MCA_prte_if_include" if uses_prrte else "OMPI_MCA_oob_tcp_if_include"
        for name in (daemons, "OMPI_MCA_btl_tcp_if_include"):
            if name not in request.environ and name.replace("include", "exclude") not in request.environ:
                env[name] = request.interface
    if request.via_srun:  # Open MPI takes its slots from these, whatever the hostfile says
        job_hosts, ranks = request.job_hosts, dict(zip(layout.hosts, layout.ranks))
        env["SLURM_TASKS_PER_NODE"] = format_counts(ranks.get(host, 1) for host in job_hosts)
        env["SLURM_NODELIST"] = request.environ.get("SLURM_JOB_NODELIST") or ",".join(job_hosts)
    elif not request.is_local:  # ssh carries no variables, and Open MPI forwards only those that are named
        flags += [word for name in sorted(request.environ) if _travels(name) for word in ("-x", name)]
    return Recipe(flags, env, files=_hostfile(request, hostfile))


def _pals(request: Request) -> Recipe:
    layout = request.layout
    if len(set(layout.ranks[:-1])) > 1 or layout.ranks[-1] > layout.ranks[0]:
        raise UsageError("PALS puts the same number of ranks on each host but the last: give --ppn.")
    flags = ["-n", str(layout.world_size), "--ppn", str(layout.ranks[0]), "--hostfile", request.hostfile]
    flags += ["--envall", *request.unless_given(["--cpu-bind", request.cpu_bind or "none"], "depth", "d")]
    if request.keep_survivors:
        flags.append("--no-abort-on-failure")
    # PALS gives each launch a folder inside TMPDIR, and under PBS's own the path is too long for a socket.
    return Recipe(flags, {"TMPDIR": "/tmp"}, files=_hostfile(request, _lines(layout, "{host}")))


def _unknown(request: Request) -> Recipe:
    """Use the one flag that the MPI standard names, and a hostfile in the commonest form."""
    flags = ["-n", str(request.layout.world_size)]
    if request.is_local:
        return Recipe(flags)
    files = _hostfile(request, _line_for_each_rank(request.layout))
    return Recipe([*flags, "-machinefile", request.hostfile], files=files)


def _hostfile(request: Request, text: str | None) -> dict[str, str]:
    return {request.hostfile: text} if text else {}


def _lines(layout: Layout, template: str) -> str:
    return "".join(
        template.format(host=host, count=count) + "\n" for host, count in zip(layout.hosts, layout.ranks)
    )


def _line_for_each_rank(layout: Layout) -> str:
    return "".join(f"{host}\n" for host in layout.rank_hosts)


def _inner_srun(request: Request) -> dict[str, str]:
    """Options for the srun with which an mpiexec starts its proxies."""
    if not request.via_srun:
        return {}
    return {
        "SLURM_OVERLAP": "1",
        "SLURM_CPU_BIND": "none",
        "SLURM_MPI_TYPE": "none",
        "SLURM_EXPORT_ENV": "ALL",
        **({"SLURM_GPUS_PER_NODE": str(request.gpus_per_node)} if request.gpus_per_node else {}),
    }


def _set_by_slurm(request: Request) -> tuple[str, ...]:
    """Slurm tells each node its own devices; the caller's list is for one step on one node."""
    uses_steps = request.via_srun and (request.has_srun or not request.is_local)
    return VISIBILITY_VARIABLES if uses_steps and request.scheduler_chose_gpus else ()


def _travels(name: str) -> bool:
    of_this_host = name in ("HOSTNAME", "HOST", "DISPLAY", "PWD", "OLDPWD", "SHLVL", "_", "XDG_RUNTIME_DIR")
    return name.isidentifier() and not of_this_host and not name.startswith(("SSH_", "OMPI_", "PRTE_"))


_RECIPES: dict[str, Callable[[Request], Recipe]] = {
    "srun": _srun,
    "mpich": _hydra,
    "intel": _intel,
    "openmpi": _open_mpi,
    "pals": _pals,
    "other": _unknown,
}
