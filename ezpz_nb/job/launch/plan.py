"""The plan of a launch: where each rank goes, and the exact commands that put it there."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ezpz_nb.job.discovery import find_allocation
from ezpz_nb.job.hosts import network
from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostlist import format_counts, name_hosts
from ezpz_nb.job.launch import spares
from ezpz_nb.job.launch.choice import choose_launcher
from ezpz_nb.job.launch.distribution import RankDistribution, check_memory, distribute_ranks, with_devices
from ezpz_nb.job.launch.environment import without_stale
from ezpz_nb.job.launch.launchers import LauncherRequest, settings_for
from ezpz_nb.job.launch.mpi import MpiSoftware
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.machines import Machine, machine_for
from ezpz_nb.job.schedulers import scheduler_of
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.system.state_dir import write_whole


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)  # the whole environment, so it may hold secrets


@dataclass(frozen=True)
class LaunchPlan:
    allocation: Allocation
    hosts: tuple[str, ...]  # those that get ranks
    ranks_per_host: tuple[int, ...]  # one number for each of `hosts`
    is_local: bool
    interface: str
    address: str  # the address at which the ranks reach the calling machine
    launcher: MpiSoftware | None
    library: MpiSoftware | None
    machine: Machine | None
    notes: tuple[str, ...]
    commands: tuple[Command, ...]  # the launcher's, or one for each rank where there is no MPI
    files: tuple[tuple[Path, str], ...]
    inherited: Mapping[str, str] = field(repr=False, compare=False)  # the caller's environment
    chosen_timeout: float | None = None

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_host)

    @property
    def rank_hosts(self) -> tuple[str, ...]:
        return RankDistribution(self.hosts, self.ranks_per_host).rank_hosts

    @property
    def uses_mpi(self) -> bool:
        return self.launcher is not None

    @property
    def start_timeout(self) -> float:
        """The seconds that the ranks get to start."""
        if self.chosen_timeout:
            return self.chosen_timeout
        for_shared_cores = 5 * max(self.ranks_per_host)
        for_shared_file_system = 30 * (len(self.hosts) - 1) ** 0.5
        return 90.0 + for_shared_cores + for_shared_file_system

    def write_files(self) -> None:
        for path, text in self.files:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(path, text)

    def name_ranks(self, ranks: Iterable[int]) -> str:
        """Return `ranks 2-3 on n2`."""
        chosen = sorted(ranks)
        rank_hosts = self.rank_hosts
        hosts = list(dict.fromkeys(rank_hosts[rank] for rank in chosen))
        return f"{name_ranks(chosen)} on {name_hosts(hosts)}"

    def summary(self) -> str:
        ranks = "1 rank" if self.world_size == 1 else f"{self.world_size} ranks"
        if len(self.hosts) == 1:
            return f"{ranks} on {self.hosts[0]}"
        counts = self.ranks_per_host
        each = f"{counts[0]} each" if len(set(counts)) == 1 else format_counts(counts)
        return f"{ranks} on {len(self.hosts)} hosts ({each}): {name_hosts(self.hosts)}"

    def describe(self) -> str:
        source = f", from {self.allocation.source}" if self.allocation.scheduler else ""
        rows = [("Ranks", self.summary()), ("Allocation", f"{self.allocation}{source}")]
        if self.machine:
            rows.append(("Machine", self.machine.name))
        rows.append(
            ("Launcher", f"{self.launcher}, for {self.library}" if self.launcher else "none (no MPI)")
        )
        rows.append(("Network", f"{self.interface} ({self.address})"))
        rows += [("Note", note) for note in self.notes]
        rows += [("Hostfile", f"{path}: {name_hosts(text.splitlines())}") for path, text in self.files]
        rows += [("Command", self.command_line(command)) for command in self.commands]
        return "\n".join(f"{label + ':':<12}{text}" for label, text in rows)

    def command_line(self, command: Command) -> str:
        """Return the command as one could type it in the caller's shell."""
        unset = []
        for name in sorted(self.inherited):
            if name not in command.env:
                unset += ["-u", name]
        changed = [
            f"{name}={value}" for name, value in command.env.items() if self.inherited.get(name) != value
        ]
        return shlex.join(["env", *unset, *sorted(changed), *command.argv])


def plan_launch(
    options: LaunchOptions,
    command: Sequence[str],
    run_dir: Path,
    *,
    keep_survivors: bool = False,
    environ: Mapping[str, str] | None = None,
    tries_hosts: bool = False,
) -> LaunchPlan:
    """Plan to run `command` as every rank.

    Nothing is written or started, unless there are spare nodes and `tries_hosts` allows a trial of each host.
    `keep_survivors` asks the launcher to leave the other ranks running when one dies, and to read no input.
    """
    inherited = dict(os.environ if environ is None else environ)
    allocation = find_allocation(options, inherited)
    scheduler = scheduler_of(allocation)
    variables = {**inherited, **dict(allocation.variables), **dict(options.env)}
    # A laptop's name may match a supercomputer's pattern, such as x1*. So those settings apply only on
    # several hosts or in a job.
    on_cluster = allocation.scheduler is not None or len(allocation.hosts) > 1
    machine = machine_for(allocation.hosts[0], variables) if on_cluster else None
    device = options.device or variables.get("TORCH_DEVICE", "").lower() or None
    if device not in ("cpu", "mps"):
        allocation = with_devices(allocation, machine, variables)
    if allocation.in_step and not allocation.job_hosts:  # a step's variables hide the job's own task counts
        allocation = replace(allocation, slots=scheduler.tasks_per_node(allocation, variables))
    spare_note = ""
    if options.spare_nodes:
        answers = partial(_can_start_on, options, run_dir, inherited) if tries_hosts else bool
        allocation, spare_note = spares.without_spares(allocation, options.spare_nodes, answers)
    distribution = distribute_ranks(options, allocation, device)
    is_local = all(map(network.is_this_host, distribution.hosts))
    if is_local:
        check_memory(distribution.world_size)

    imposed = scheduler.imposed_variables(variables)
    passed_on = without_stale(variables, scheduler.job_variables(variables))
    env = {
        **(machine.env if machine else {}),
        **{name: value for name, value in passed_on.items() if name not in imposed},
        **dict(options.env),
    }
    components = scheduler.components(variables)
    # Only srun can start ranks outside the first component of a heterogeneous job.
    needs_srun = bool(components) and not set(distribution.hosts) <= set(components[0])
    choice = choose_launcher(options.launcher, allocation, is_local, env, needs_srun)
    is_hydra = choice.launcher is not None and choice.launcher.kind == "mpich"
    if needs_srun or (is_hydra and scheduler.launcher == "srun"):
        # Slurm numbers a job's components, and hydra's proxies, in the job's order of hosts.
        distribution = distribution.in_order_of(allocation.job_hosts or allocation.hosts)
    interface, address = _choose_interface(options, distribution, machine, is_local, variables)
    env.update(choice.env, EZPZ_NB_WORLD_SIZE=str(distribution.world_size), EZPZ_NB_ADDRESS=address)
    env["EZPZ_NB_MPI"] = "1" if choice.launcher else "0"
    if any(allocation.devices):
        env["EZPZ_NB_JOB_GPUS"] = "1"  # so that a rank warns if torch finds no GPU
    if distribution.device:
        env["TORCH_DEVICE"] = distribution.device
    if not is_local and env.get("GLOO_SOCKET_IFNAME") in ("lo", "lo0"):
        del env["GLOO_SOCKET_IFNAME"]
    if options.interface:
        env["EZPZ_NB_INTERFACE"] = options.interface
        env["GLOO_SOCKET_IFNAME"] = options.interface

    if options.wrapper and is_local and not shutil.which(options.wrapper[0], path=env.get("PATH")):
        raise UsageError(f"There is no program {options.wrapper[0]}: check --wrapper, or load its module.")
    command = [*options.wrapper, *command]
    files: tuple[tuple[Path, str], ...] = ()
    if choice.launcher is None:
        if options.launcher_args:
            raise UsageError("These ranks start without a launcher: drop --launcher-args, or install MPI.")
        commands = _commands_without_mpi(command, env, distribution.world_size, Path(run_dir).absolute())
    else:
        request = LauncherRequest(
            launcher=choice.launcher,
            allocation=allocation,
            distribution=distribution,
            environ=env,
            user_flags=options.launcher_args,
            hostfile=str(Path(run_dir).absolute() / "hostfile"),
            is_local=is_local,
            keep_survivors=keep_survivors,
            interface=interface,
            address=address,
            pmi=choice.pmi,
            cpu_bind=machine.cpu_bind.get(str(max(distribution.ranks_per_host))) if machine else None,
            scheduler_chose_gpus=any(name in variables for name in scheduler.gpu_variables),
            components=components,
        )
        settings = settings_for(request)
        env = {name: value for name, value in env.items() if name not in settings.unset}
        argv = (str(choice.launcher.path), *settings.flags, *options.launcher_args, *_as_one_program(command))
        commands = (Command(argv, {**env, **settings.env, **dict(options.env)}),)
        files = tuple((Path(path), text) for path, text in settings.files.items())
    return LaunchPlan(
        allocation=allocation,
        hosts=distribution.hosts,
        ranks_per_host=distribution.ranks_per_host,
        is_local=is_local,
        interface=interface,
        address=address,
        launcher=choice.launcher,
        library=choice.library,
        machine=machine,
        notes=(*distribution.notes, *choice.notes, *filter(None, [spare_note])),
        commands=commands,
        files=files,
        inherited=inherited,
        chosen_timeout=options.start_timeout,
    )


def _can_start_on(options: LaunchOptions, run_dir: Path, environ: Mapping[str, str], host: str) -> bool:
    alone = replace(options, n=1, ppn=None, hosts=host, hostfile=None, wrapper=(), spare_nodes=None)
    plan = plan_launch(alone, ["true"], run_dir / f"trial-{host}", keep_survivors=True, environ=environ)
    plan.write_files()
    return spares.succeeds(plan.commands[0].argv, dict(plan.commands[0].env))


def _choose_interface(
    options: LaunchOptions,
    distribution: RankDistribution,
    machine: Machine | None,
    is_local: bool,
    environ: Mapping[str, str],
) -> tuple[str, str]:
    if is_local:
        if options.interface:
            network.reachable_address(options.interface)  # refuses a misspelt name before any rank starts
        return network.reachable_address(environ={"EZPZ_NB_ADDRESS": network.LOOPBACK})
    name = options.interface or environ.get("EZPZ_NB_INTERFACE")
    if not name and machine and machine.interface in network.interfaces():
        name = machine.interface
    interface, address = network.reachable_address(name, distribution.hosts, environ={})
    if name and network.is_loopback(address):
        raise UsageError(f"Other hosts cannot reach {interface} ({address}): choose another --interface.")
    return interface, address


def _commands_without_mpi(
    command: Sequence[str], env: Mapping[str, str], size: int, run_dir: Path
) -> tuple[Command, ...]:
    # Another process may take the port first, so setup_torch uses the rendezvous file instead.
    shared = {"MASTER_ADDR": network.LOOPBACK, "MASTER_PORT": str(network.free_port()), **env}
    shared.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    shared["EZPZ_NB_RENDEZVOUS"] = str(run_dir / "rendezvous.json")
    return tuple(
        Command(tuple(command), {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(size)
    )


def _as_one_program(command: Sequence[str]) -> Sequence[str]:
    """Wrap the command in a shell if needed. Launchers split at a lone colon, and some drop empty words."""
    if ":" in command or "" in command:
        return ["/bin/sh", "-c", f"exec {shlex.join(command)}"]
    return command
