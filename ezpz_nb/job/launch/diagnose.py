"""Finds the likely cause of a failed launch, from the plan and the launcher's log."""

from __future__ import annotations

import re

from ezpz_nb.job.hosts import network
from ezpz_nb.job.launch.mpi import is_compatible
from ezpz_nb.job.launch.plan import LaunchPlan

RUN_DOCTOR = 'Run "ezpz-nb doctor".'
_UNKNOWN_HOST = "The host {0} is unknown here: check its spelling in the hostfile or --hosts."

_STUCK_LAUNCHER_SIGNS = (
    r"^ssh: (?:Could not resolve hostname|connect to host)|^Host key verification failed"
    r"|^\S+@\S+: Permission denied \(|hydra_pmi_proxy: No such file|mpi/pmi2: invalid client request"
)

# The first pattern that matches the log is used, so a cause must be listed before its consequences.
_CAUSES = (
    (
        r"Could not resolve hostname ([^\s:]+)|unable to get host address for (\S+)",
        _UNKNOWN_HOST,
    ),
    (
        r"Host key verification failed",
        "ssh does not know a host's key: ssh to each host once by hand, and accept it.",
    ),
    (
        r"Permission denied \(|Permission denied, please try again",
        "ssh asked for a password: set up a key, so that `ssh HOST true` works on every host without one.",
    ),
    (
        r"ssh: connect to host (\S+) port",
        "ssh cannot reach {0}: check that it is up and belongs to a job that is still running.",
    ),
    (
        r"Invalid job id|job \S+ has expired|Job/step already completing or completed|DUE TO TIME LIMIT",
        "The Slurm job has ended: start a new one with salloc.",
    ),
    (
        r"(?i)invalid MPI type|Couldn't find the specified plugin name for mpi|Invalid MPI plugin",
        "This Slurm lacks the PMI plugin that was asked for (see `srun --mpi=list`): try --launcher mpiexec.",
    ),
    (
        r"mpi/pmi2: invalid client request",
        "Slurm's PMI cannot read what this MPI sends: use --launcher mpiexec.",
    ),
    (
        r"direct launched using \"srun\"",
        "This Open MPI was not built for the PMI that srun offered: try --launcher mpiexec.",
    ),
    (
        r"step creation (?:temporarily|still) disabled|Requested nodes are busy",
        "Another step holds the job's nodes: end it (`squeue --steps` lists them).",
    ),
    (
        r"Unable to create step for job \S+ (.+)",
        "Slurm refused the step ({0}): ask for fewer ranks or hosts, or for a larger job.",
    ),
    (
        r"(?i)(?:unrecognized argument|(?:unrecognized|unknown) option):? +[\"'`]?([^\s\"'`]+)",
        "The flag {0} was not understood: check --launcher-args, and the command that --dry-run prints.",
    ),
    (
        r"No module named '?([\w.]+)",
        "A rank cannot import {0}: install it in this Python environment, which every host must see.",
    ),
    (
        r"execvp error on file (\S+)|(\S+hydra_pmi_proxy): No such|"
        r"execve\(\): (\S+):|Executable: (\S+)|(\S+): (?:command )?not found",
        "A host cannot run {0}: check the name, and that it lies on a file system that every host shares.",
    ),
    (
        r"cannot load MPI library|libmpi\S*: cannot open shared object",
        f"A rank cannot load the MPI library: load the MPI module before starting Jupyter. {RUN_DOCTOR}",
    ),
    (
        r"(\S+ has no interface '[^']+')",
        "{0}: choose an --interface that every host has, or drop the flag.",
    ),
    (
        r"not enough slots available",
        "Open MPI counts fewer slots than ranks: ask for fewer, or drop --map-by from --launcher-args.",
    ),
    (
        r"(?i)oom[-_ ]kill|out of memory|MemoryError|Cannot allocate memory",
        "The ranks ran out of memory: start fewer, or ask the scheduler for more.",
    ),
    (
        r"No space left on device|Disk quota exceeded",
        "A disk is full: free space in /dev/shm, $TMPDIR and your home folder, or set EZPZ_NB_HOME.",
    ),
    (
        r"(?i)address already in use|EADDRINUSE",
        "Another process took a port that the ranks needed: start again, without a fixed MASTER_PORT.",
    ),
    (
        r"fi_getinfo\(\) failed|OFI \w+ failed",
        "MPI found no network that it can use: load the site's libfabric, or set FI_PROVIDER_PATH.",
    ),
    (
        r"(?i)\bVNIs?\b",
        'The network has no VNI left for this launch: try --launcher-args="--no-vni".',
    ),
    (
        r"unable to connect from|connectFullMesh|No route to host|could not reach rank 0",
        'The hosts cannot reach each other: choose another --interface ("ezpz-nb doctor" lists them).',
    ),
)


def diagnose_launch(plan: LaunchPlan, log_text: str) -> str:
    """Return the likely cause and its remedy, in one or two sentences."""
    return known_cause(plan, log_text) or f"The log shows no cause that is known to ezpz_nb. {RUN_DOCTOR}"


def launcher_is_stuck(log_text: str) -> bool:
    """Whether the log shows a fault after which the launcher may wait for ever, such as ssh giving up."""
    return bool(re.search(_STUCK_LAUNCHER_SIGNS, log_text, re.MULTILINE))


def known_cause(plan: LaunchPlan, log_text: str) -> str | None:
    if "is rank 0 of 1" in log_text and plan.world_size > 1:
        mismatch = _describe_mismatch(plan)
        return f"Started {plan.world_size} processes, but each is rank 0 of 1: {mismatch}. {RUN_DOCTOR}"
    for pattern, message in _CAUSES:
        if match := re.search(pattern, log_text):
            detail = next((group for group in match.groups() if group), "")
            return message.format(detail.strip())
    # MPICH's launcher sometimes exits before it has passed on what ssh said.
    if "Launch proxy failed" in log_text:
        for host in plan.hosts:
            if not network.resolve(host):
                return _UNKNOWN_HOST.format(host)
    launcher = plan.launcher
    library = plan.library
    if launcher and library and launcher.kind != "other" and not is_compatible(launcher, library):
        return f"The launcher does not suit the MPI library: {_describe_mismatch(plan)}. {RUN_DOCTOR}"
    return None


def _describe_mismatch(plan: LaunchPlan) -> str:
    launcher = plan.launcher
    library = plan.library
    if launcher and library and launcher.kind == "srun":
        plugin = "pmix" if library.kind == "openmpi" else "pmi2"
        return (
            f"srun did not offer the PMI that {library} speaks, so try --mpi={plugin} or --launcher mpiexec"
        )
    if launcher and library and not is_compatible(launcher, library):
        overrides = [name for name in ("MPI4PY_LIBMPI", "MPI4PY_MPIABI") if plan.commands[0].env.get(name)]
        remedy = f", as {overrides[0]} asks; unset that, or drop --launcher" if overrides else ""
        return f"{launcher.path} is {launcher} and mpi4py loaded {library}{remedy}"
    return f"the ranks loaded another MPI library than the {library} that the launcher was chosen for"
