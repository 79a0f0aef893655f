"""The flags, environment variables and hostfile that each launcher needs to place the ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostlist import format_counts
from ezpz_nb.job.hosts.network import is_this_host
from ezpz_nb.job.hosts.resources import VISIBILITY_VARIABLES
from ezpz_nb.job.launch.distribution import RankDistribution
from ezpz_nb.job.launch.mpi import MpiSoftware
from ezpz_nb.job.schedulers import scheduler_of
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import which


@dataclass(frozen=True)
class LauncherRequest:
    """All that a launcher's flags depend on."""

    launcher: MpiSoftware
    allocation: Allocation
    distribution: RankDistribution
    environ: Mapping[str, str]  # the environment for the ranks
    user_flags: tuple[str, ...]  # from --launcher-args
    hostfile: str  # where to write one, if the launcher needs it
    is_local: bool
    keep_survivors: bool  # leave the other ranks running when one dies
    interface: str
    address: str
    pmi: str | None = None
    cpu_bind: str | None = None
    scheduler_chose_gpus: bool = False
    components: tuple[tuple[str, ...], ...] = ()  # the hosts of each component of a heterogeneous job

    @property
    def in_slurm_job(self) -> bool:
        """Whether the hosts are reached through srun, which mpiexec also uses to start its proxies."""
        return scheduler_of(self.allocation).launcher == "srun"

    @property
    def can_use_srun(self) -> bool:
        """Whether srun is installed too. A container has Slurm's variables, but not its programs."""
        return self.in_slurm_job and which("srun", self.environ) is not None

    @property
    def gpus_per_node(self) -> int | None:
        """The --gpus-per-node that gives a step all the job's GPUs. None if the hosts' counts differ."""
        if not self.allocation.slurm_gives_gpus:
            return None
        gpus_by_host = dict(zip(self.allocation.hosts, self.allocation.devices))
        counts = {gpus_by_host[host] for host in self.distribution.hosts}
        return counts.pop() if len(counts) == 1 else None

    @property
    def job_hosts(self) -> tuple[str, ...]:
        return self.allocation.job_hosts or self.allocation.hosts

    @property
    def in_job_order(self) -> bool:
        used = set(self.distribution.hosts)
        return self.distribution.hosts == tuple(host for host in self.job_hosts if host in used)

    def unless_given(self, flags: list[str], *synonyms: str) -> list[str]:
        """Return `flags`, or nothing if the user gave that option. Some launchers refuse an option twice."""
        given = {_option_name(word) for word in self.user_flags if word.startswith("-")}
        if given & {_option_name(flags[0]), *synonyms}:
            return []
        return flags


def _option_name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-")


@dataclass(frozen=True)
class LauncherSettings:
    """The flags, changes to the environment and hostfiles with which to run a launcher."""

    flags: list[str]
    env: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # text by path


def settings_for(request: LauncherRequest) -> LauncherSettings:
    return _SETTINGS_BY_LAUNCHER[request.launcher.kind](request)


def _srun(request: LauncherRequest) -> LauncherSettings:
    common_flags = request.unless_given([f"--mpi={request.pmi}"]) if request.pmi else []
    common_flags.append("--export=ALL")
    if request.keep_survivors:
        common_flags += ["--kill-on-bad-exit=0", "--no-kill", "--wait=0", "--input=none"]
    else:
        common_flags += ["--kill-on-bad-exit=1", "--input=0"]
    job_id = request.allocation.job_id
    flags = [f"--jobid={job_id}"] if job_id else []
    files: dict[str, str] = {}
    components = _split_by_component(request)
    for index, (group_flags, component) in enumerate(components):
        placement_flags, hostfile = _srun_placement(component)
        flags += [*group_flags, *placement_flags, *common_flags]
        files.update(_hostfile_entry(component, hostfile))
        # The user's flags and the command follow the last component. srun runs that command in all of them.
        if index < len(components) - 1:
            flags += [*request.user_flags, ":"]
    return LauncherSettings(flags, unset=_variables_set_by_slurm(request), files=files)


def _split_by_component(request: LauncherRequest) -> list[tuple[list[str], LauncherRequest]]:
    """Return a --het-group flag and a request for each component of a heterogeneous job that gets ranks.

    For an ordinary job, return the request itself with no flag.
    """
    components = []
    unassigned = set(request.distribution.hosts)
    for index, hosts in enumerate(request.components):
        distribution = request.distribution.in_order_of([host for host in hosts if host in unassigned])
        if distribution.hosts:
            component = replace(
                request,
                distribution=distribution,
                allocation=replace(request.allocation, job_hosts=hosts),
                hostfile=f"{request.hostfile}{index}",
            )
            components.append(([f"--het-group={index}"], component))
        unassigned -= set(hosts)
    return components or [([], request)]


def _srun_placement(request: LauncherRequest) -> tuple[list[str], str | None]:
    """Return srun's flags for placing the ranks, and the text of a hostfile if they need one."""
    distribution = request.distribution
    # --overlap shares the nodes with the step that the caller may be in. With no --cpus-per-task, the new
    # step has all of the job's CPUs, on every version of Slurm.
    flags = ["--overlap", f"--ntasks={distribution.world_size}"]
    hostfile = None
    if distribution.is_even and request.in_job_order:
        flags += [
            f"--nodes={len(distribution.hosts)}",
            f"--ntasks-per-node={distribution.ranks_per_host[0]}",
            "--distribution=block",
        ]
        if distribution.hosts != request.job_hosts:
            hostfile = _line_for_each_host(distribution, "{host}")
    else:
        flags.append("--distribution=arbitrary")
        hostfile = _line_for_each_rank(distribution)
    if hostfile:
        flags.append(f"--nodelist={request.hostfile}")
    cpus_by_host = dict(zip(request.allocation.hosts, request.allocation.cpus))
    if any(count > cpus_by_host.get(host, 0) for host, count in distribution.ranks_by_host.items()):
        flags.append("--overcommit")
    if gpus := request.gpus_per_node:
        flags += request.unless_given([f"--gpus-per-node={gpus}"], "gpus", "G", "gpus-per-task", "gres")
    flags += request.unless_given([f"--cpu-bind={request.cpu_bind or 'none'}"])
    return flags, hostfile


def _hydra(request: LauncherRequest) -> LauncherSettings:
    distribution = request.distribution
    flags = ["-n", str(distribution.world_size)]
    hostfile = None
    if request.is_local and not request.can_use_srun:
        flags += [*request.unless_given(["-launcher", "fork"], "bootstrap"), "-hosts", "localhost"]
    else:
        hostfile = _line_for_each_host(distribution, "{host}:{count}")
        flags += ["-f", request.hostfile]
        if request.in_slurm_job:
            flags += request.unless_given(
                ["-launcher", "slurm" if request.can_use_srun else "ssh"], "bootstrap"
            )
        # Give the proxies an address to connect to: this host's name may resolve to 127.0.1.1, or not at all.
        flags += request.unless_given(["-localhost", request.address], "iface")
    if request.keep_survivors:
        flags.append("-disable-auto-cleanup")
    return LauncherSettings(
        flags,
        _proxy_srun_options(request),
        _variables_set_by_slurm(request),
        _hostfile_entry(request, hostfile),
    )


def _intel(request: LauncherRequest) -> LauncherSettings:
    flags = ["-n", str(request.distribution.world_size), "-machinefile", request.hostfile]
    if not request.can_use_srun and (request.is_local or request.in_slurm_job):
        flags += request.unless_given(["-bootstrap", "fork" if request.is_local else "ssh"], "launcher")
    if not request.is_local:
        flags += request.unless_given(["-iface", request.interface])
    if request.keep_survivors:
        flags.append("-disable-auto-cleanup")
    env = {**_proxy_srun_options(request), "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}
    # Intel's wheel has no set-up script to say where its network providers are.
    providers = Path(str(request.launcher.path)).parents[1] / "lib" / "libfabric"
    if "FI_PROVIDER_PATH" not in request.environ and any(providers.glob("*-fi.so")):
        env["FI_PROVIDER_PATH"] = str(providers)
    unset = ("I_MPI_PMI_LIBRARY", *_variables_set_by_slurm(request))
    hostfile = _line_for_each_host(request.distribution, "{host}:{count}")
    return LauncherSettings(flags, env, unset, _hostfile_entry(request, hostfile))


def _open_mpi(request: LauncherRequest) -> LauncherSettings:
    distribution = request.distribution
    uses_prrte = request.launcher.major >= 5
    flags = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    flags += ["-n", str(distribution.world_size)]
    hostfile = None
    mapping = "slot"
    if request.is_local and request.allocation.scheduler is None:
        flags += ["--host", f"localhost:{distribution.world_size}"]
    else:
        flags += ["--hostfile", request.hostfile]
        # Open MPI fills the caller's host first, and a scheduler's hosts in the job's order. Any other
        # order needs a hostfile with a line for each rank.
        this_host_comes_later = any(map(is_this_host, distribution.hosts[1:]))
        if distribution.is_even and request.in_job_order and not this_host_comes_later:
            hostfile = _line_for_each_host(distribution, "{host} slots={count}")
            mapping = f"ppr:{distribution.ranks_per_host[0]}:node"
        else:
            hostfile = _line_for_each_rank(distribution)
            mapping = "seq"
    flags += request.unless_given(["--map-by", f"{mapping}:OVERSUBSCRIBE"])
    flags += request.unless_given(["--bind-to", "none"])
    if request.keep_survivors:
        flags += ["--stdin", "none"]
        flags += ["--runtime-options", "recoverable"] if uses_prrte else ["--enable-recovery"]
    env = _proxy_srun_options(request)
    if "EZPZ_NB_INTERFACE" in request.environ and not request.is_local:
        for_daemons = "PRTE_MCA_prte_if_include" if uses_prrte else "OMPI_MCA_oob_tcp_if_include"
        for name in (for_daemons, "OMPI_MCA_btl_tcp_if_include"):
            if name not in request.environ and name.replace("include", "exclude") not in request.environ:
                env[name] = request.interface
    if request.in_slurm_job:  # Open MPI takes its slots from these, whatever the hostfile says
        ranks_by_host = distribution.ranks_by_host
        env["SLURM_TASKS_PER_NODE"] = format_counts(ranks_by_host.get(host, 1) for host in request.job_hosts)
        env["SLURM_NODELIST"] = request.environ.get("SLURM_JOB_NODELIST") or ",".join(request.job_hosts)
    elif not request.is_local:  # ssh carries no variables, and Open MPI forwards only those that are named
        for name in sorted(request.environ):
            if _should_forward(name):
                flags += ["-x", name]
    return LauncherSettings(flags, env, files=_hostfile_entry(request, hostfile))


def _pals(request: LauncherRequest) -> LauncherSettings:
    distribution = request.distribution
    counts = distribution.ranks_per_host
    if len(set(counts[:-1])) > 1 or counts[-1] > counts[0]:
        raise UsageError("PALS puts the same number of ranks on each host but the last: give --ppn.")
    flags = ["-n", str(distribution.world_size), "--ppn", str(counts[0]), "--hostfile", request.hostfile]
    flags += ["--envall", *request.unless_given(["--cpu-bind", request.cpu_bind or "none"], "depth", "d")]
    if request.keep_survivors:
        flags.append("--no-abort-on-failure")
    # PALS makes a folder inside TMPDIR for each launch. Under PBS's TMPDIR, socket paths there are too long.
    env = {"TMPDIR": "/tmp"}
    hostfile = _line_for_each_host(distribution, "{host}")
    return LauncherSettings(flags, env, files=_hostfile_entry(request, hostfile))


def _unknown_launcher(request: LauncherRequest) -> LauncherSettings:
    """Use the one flag that the MPI standard names, and a hostfile in the commonest form."""
    flags = ["-n", str(request.distribution.world_size)]
    if request.is_local:
        return LauncherSettings(flags)
    files = _hostfile_entry(request, _line_for_each_rank(request.distribution))
    return LauncherSettings([*flags, "-machinefile", request.hostfile], files=files)


def _hostfile_entry(request: LauncherRequest, text: str | None) -> dict[str, str]:
    return {request.hostfile: text} if text else {}


def _line_for_each_host(distribution: RankDistribution, template: str) -> str:
    return "".join(
        template.format(host=host, count=count) + "\n" for host, count in distribution.ranks_by_host.items()
    )


def _line_for_each_rank(distribution: RankDistribution) -> str:
    return "".join(f"{host}\n" for host in distribution.rank_hosts)


def _proxy_srun_options(request: LauncherRequest) -> dict[str, str]:
    """Return the variables that configure the srun with which mpiexec starts its proxies."""
    if not request.in_slurm_job:
        return {}
    options = {
        "SLURM_OVERLAP": "1",
        "SLURM_CPU_BIND": "none",
        "SLURM_MPI_TYPE": "none",
        "SLURM_EXPORT_ENV": "ALL",
    }
    if request.gpus_per_node:
        options["SLURM_GPUS_PER_NODE"] = str(request.gpus_per_node)
    return options


def _variables_set_by_slurm(request: LauncherRequest) -> tuple[str, ...]:
    """Return the variables to unset. Slurm sets CUDA_VISIBLE_DEVICES for each step and node by itself."""
    uses_steps = request.in_slurm_job and (request.can_use_srun or not request.is_local)
    return VISIBILITY_VARIABLES if uses_steps and request.scheduler_chose_gpus else ()


def _should_forward(name: str) -> bool:
    """Whether ranks on other hosts should get this variable. Those that describe this host stay here."""
    of_this_host = name in ("HOSTNAME", "HOST", "DISPLAY", "PWD", "OLDPWD", "SHLVL", "_", "XDG_RUNTIME_DIR")
    return name.isidentifier() and not of_this_host and not name.startswith(("SSH_", "OMPI_", "PRTE_"))


_SETTINGS_BY_LAUNCHER: dict[str, Callable[[LauncherRequest], LauncherSettings]] = {
    "srun": _srun,
    "mpich": _hydra,
    "intel": _intel,
    "openmpi": _open_mpi,
    "pals": _pals,
    "other": _unknown_launcher,
}
