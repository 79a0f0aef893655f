"""The checks of `ezpz-nb doctor`: they test what a launch needs, and give a remedy for each problem."""

from __future__ import annotations

import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ezpz_nb import __version__
from ezpz_nb.job.discovery import find_allocation
from ezpz_nb.job.hosts import network, resources
from ezpz_nb.job.hosts.hostlist import format_counts, name_hosts
from ezpz_nb.job.launch.choice import INSTALL_MPI
from ezpz_nb.job.launch.diagnose import RUN_DOCTOR, known_cause, launcher_is_stuck
from ezpz_nb.job.launch.mpi import MpiSoftware, find_launchers, is_compatible
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.launch.plan import LaunchPlan, plan_launch
from ezpz_nb.job.schedulers import SCHEDULERS, job_status
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.processes import end_process_tree
from ezpz_nb.system.programs import which
from ezpz_nb.system.state_dir import create_run_dir, name_run_dir

OK = "ok"
WARN = "warn"
FAIL = "FAIL"

_PROBE_COMMAND = (sys.executable, "-m", "ezpz_nb.cli.probe")


@dataclass(frozen=True)
class Check:
    name: str
    verdict: str
    finding: str
    remedy: str = ""

    def __str__(self) -> str:
        details = textwrap.indent(self.remedy, " " * 18)
        return f"{self.verdict:<6}{self.name:<12}{self.finding}\n{details}".rstrip()


def run_checks(options: LaunchOptions, dry_run: bool = False) -> Iterator[Check]:
    """Yield each check as it ends. The last ones start real ranks, unless this is a dry run."""
    yield _check_packages()
    scheduler = _check_scheduler(options)
    yield scheduler
    if scheduler.verdict == FAIL:
        return
    run_dir = name_run_dir("doctor")
    try:
        plan = plan_launch(options, _PROBE_COMMAND, run_dir)
    except UsageError as error:
        yield Check("Plan", FAIL, str(error))
        return
    yield _check_mpi(plan, options, plan.commands[0].env)
    yield _check_devices(plan)
    yield _check_network(plan)
    yield Check("Plan", OK, plan.summary(), plan.describe() if dry_run else "")
    if not dry_run:
        yield from _check_on_ranks(plan, run_dir)


def _check_packages() -> Check:
    found = [f"ezpz_nb {__version__}", f"Python {sys.version.split()[0]}"]
    for name in ("torch", "mpi4py", "ipyparallel"):
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            return Check("Packages", FAIL, f"{name} is not installed.", f"Run `pip install {name}`.")
    return Check("Packages", OK, ", ".join(found))


def _check_scheduler(options: LaunchOptions) -> Check:
    try:
        allocation = find_allocation(options)
    except UsageError as error:
        return Check("Scheduler", FAIL, str(error))
    hosts = name_hosts(allocation.hosts)
    if allocation.scheduler is None:
        tools = (scheduler.interactive_command for scheduler in SCHEDULERS)
        submit = next((tool for tool in tools if which(tool, os.environ)), None)
        finding = f"No job; using {allocation}: {hosts}"
        if submit and options.hosts is None and options.hostfile is None:
            remedy = (
                f"To use compute nodes, start in a job ({submit}), or join one with `ezpz-nb jobenv load`."
            )
            return Check("Scheduler", WARN, finding, remedy)
        return Check("Scheduler", OK, finding)
    status = job_status(allocation, os.environ)
    if status.running is False:
        remedy = "Wait until it runs." if status.waiting else "Start a new job from a new shell."
        return Check("Scheduler", FAIL, f"{allocation} {status}.", remedy)
    left = ""
    if status.end_time is not None:
        minutes = max(0, status.end_time - time.time()) / 60
        left = f" ({minutes:.0f} min left)"
    return Check("Scheduler", OK, f"{allocation}{left}, from {allocation.source}: {hosts}")


def _check_mpi(plan: LaunchPlan, options: LaunchOptions, environ: Mapping[str, str]) -> Check:
    launcher = plan.launcher
    library = plan.library
    if launcher is None or library is None:
        if options.launcher == "none":
            return Check("MPI", OK, "Not used, as --launcher none asks.")
        return Check("MPI", WARN, plan.notes[-1], f"For several hosts, {INSTALL_MPI}.")
    finding = f"mpi4py loads {library} ({library.path}); the launcher is {launcher} ({launcher.path})"
    if launcher.kind == "other":
        return Check("MPI", WARN, finding, "Its flags are unknown: add those it needs with --launcher-args.")
    if not is_compatible(launcher, library):
        return Check("MPI", FAIL, finding, "Drop --launcher, or set MPI4PY_LIBMPI to the launcher's library.")
    if incompatible := _incompatible_mpiexec_on_path(library, environ):
        remedy = (
            f"The mpiexec on PATH is {incompatible}, which does not suit it: use `ezpz-nb launch` instead."
        )
        return Check("MPI", WARN, finding, remedy)
    is_in_python_environment = str(library.path).startswith(os.path.realpath(sys.prefix) + "/")
    if plan.machine and not plan.is_local and is_in_python_environment:
        remedy = (
            f"This MPI may not use {plan.machine.name}'s fast network: uninstall it, and load the site's."
        )
        return Check("MPI", WARN, finding, remedy)
    return Check("MPI", OK, finding)


def _incompatible_mpiexec_on_path(library: MpiSoftware, environ: Mapping[str, str]) -> MpiSoftware | None:
    on_path = which("mpiexec", environ)
    if on_path:
        for launcher in find_launchers(library, environ):
            if not is_compatible(launcher, library) and os.path.samefile(str(launcher.path), on_path):
                return launcher
    return None


def _check_devices(plan: LaunchPlan) -> Check:
    here = f"{resources.count_cores()} cores and {resources.available_memory() / 1e9:.1f} GB free here"
    devices = plan.allocation.devices  # empty if the user asked for the CPU
    if any(devices):
        finding = f"Accelerators on each host: {format_counts(devices)}"
        has_gpu = True
    else:
        finding = "No accelerator in use"
        has_gpu = bool(devices) and os.path.exists("/dev/nvidia0")
    if has_gpu and resources.torch_accelerator() is None:
        remedy = "This torch was built for CPUs only: install the build for your GPUs."
        return Check("Devices", WARN, f"{finding}; {here}", remedy)
    return Check("Devices", OK, f"{finding}; {here}")


def _check_network(plan: LaunchPlan) -> Check:
    others = [
        f"{name} ({found[0]})" for name, found in network.interfaces().items() if name != plan.interface
    ]
    finding = f"Using {plan.interface} ({plan.address})"
    if others:
        finding += f"; also up: {name_hosts(others)}"
    if plan.is_local:
        return Check("Network", OK, finding)
    if network.is_loopback(plan.address):
        return Check(
            "Network", FAIL, finding, "Other hosts cannot reach loopback: choose another --interface."
        )
    name = socket.gethostname()
    address = network.resolve(name)
    if address is None or network.is_loopback(address):
        remedy = (
            f"{name} resolves to {address or 'nothing'}. ezpz_nb works around that; "
            f"other programs need GLOO_SOCKET_IFNAME={plan.interface}."
        )
        return Check("Network", WARN, finding, remedy)
    return Check("Network", OK, finding)


def _check_on_ranks(plan: LaunchPlan, run_dir: Path) -> Iterator[Check]:
    began = time.monotonic()
    try:
        create_run_dir(run_dir)
        plan.write_files()
        log = _run_probe(plan, run_dir / "log")
    except (UsageError, OSError) as error:
        yield Check("Collective", FAIL, str(error))
        return
    finally:
        shutil.rmtree(run_dir, ignore_errors=True)
    collective = _check_collective(plan, log, time.monotonic() - began)
    yield collective
    limits = dict.fromkeys(re.findall(r"probe: rank [0-9]+ is limited: (.+)", log))
    yield from (Check("Torch", WARN, limit) for limit in limits)
    if collective.verdict == OK and not limits:
        yield Check("Torch", OK, "It has all that recovery, profiles and transfers need.")


def _check_collective(plan: LaunchPlan, log: str, seconds: float) -> Check:
    size = plan.world_size
    reports = re.findall(rf"probe: rank ([0-9]+) on (\S+) counted {size} with (\S+) on ([a-z]+)", log)
    if {int(rank) for rank, *_ in reports} == set(range(size)):
        hosts = name_hosts(sorted({host for _, host, _, _ in reports}))
        _, _, backend, device = reports[0]
        how = f"{backend} on {device}, {seconds:.1f} s with start-up"
        return Check("Collective", OK, f"all_reduce counted {size} of {size} ranks on {hosts} ({how})")
    started = {int(rank) for rank in re.findall(r"probe: rank ([0-9]+) started", log)}
    absent = set(range(size)) - started
    if absent:
        finding = f"No response from {plan.name_ranks(absent)}."
    else:
        finding = "The ranks started, but all_reduce did not succeed."
    cause = known_cause(plan, log) or "Check that every host sees this Python, and try another --interface."
    other_output = [line for line in log.splitlines() if line.strip() and not line.startswith("probe:")]
    remedy = [
        cause.replace(f" {RUN_DOCTOR}", ""),
        f"$ {plan.command_line(plan.commands[0])}",
        *(f"| {line}" for line in other_output[-8:]),
    ]
    return Check("Collective", FAIL, finding, "\n".join(remedy))


def _run_probe(plan: LaunchPlan, log_path: Path) -> str:
    deadline = time.monotonic() + plan.start_timeout
    processes: list[subprocess.Popen[bytes]] = []
    with open(log_path, "ab") as log:
        try:
            for command in plan.commands:
                processes.append(
                    subprocess.Popen(
                        command.argv,
                        env=command.env,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                )
            while time.monotonic() < deadline:
                codes = [process.poll() for process in processes]
                any_failed = any(codes)
                all_ended = None not in codes
                if any_failed or all_ended or launcher_is_stuck(log_path.read_text(errors="replace")):
                    break
                time.sleep(0.05)
        finally:
            for process in processes:
                if process.poll() is None:
                    end_process_tree(process.pid)
                    process.wait()
    return log_path.read_text(errors="replace")
