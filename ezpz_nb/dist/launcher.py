"""Reads this process's rank and world size from the environment variables that its launcher set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ezpz_nb.dist.options import whole_number
from ezpz_nb.protocol.errors import UsageError


@dataclass(frozen=True)
class LauncherInfo:
    """What a launcher's variables say about this process. A field is None if no variable gives it."""

    name: str
    rank: int = 0
    world_size: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    node_index: int | None = None
    num_nodes: int | None = None
    mpi: bool = False  # whether the process can initialise MPI


_FIELDS = ("rank", "world_size", "local_rank", "local_world_size", "node_index", "num_nodes")
# One variable for each of _FIELDS, with "-" where the launcher has none.
_VARIABLES = {
    "torchrun": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE",
    "variables": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE - -",
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE - -",
    "hydra": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS - -",
    "horovodrun": "HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE - -",
    "PALS": "PALS_RANKID PMI_SIZE PALS_LOCAL_RANKID PALS_LOCAL_SIZE PALS_NODEID -",
    # SLURM_NTASKS is the job's size, and is also set for a batch script that runs plain python.
    "srun": "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID - SLURM_NODEID SLURM_STEP_NUM_NODES",
    "jsrun": "JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE JSM_NAMESPACE_LOCAL_RANK JSM_NAMESPACE_LOCAL_SIZE - -",
    "flux": "FLUX_TASK_RANK FLUX_JOB_SIZE FLUX_TASK_LOCAL_ID - - FLUX_JOB_NNODES",
    "PMI": "PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE - -",
    "PMIx": "PMIX_RANK - - - - -",
}
# Innermost first: under mpiexec in an allocation, Slurm's variables describe mpiexec's proxies.
_MARKERS = (
    ("Open MPI", "OMPI_COMM_WORLD_RANK"),
    ("hydra", "MPI_LOCALRANKID"),
    ("horovodrun", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    ("srun", "SLURM_STEP_NUM_TASKS"),
    ("PALS", "PALS_RANKID"),
    ("jsrun", "JSM_NAMESPACE_RANK"),
    ("flux", "FLUX_TASK_RANK"),
    ("PMI", "PMI_RANK"),
    ("PMIx", "PMIX_RANK"),
)
_LAUNCH_IDS = {
    "srun": ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"),
    "horovodrun": ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
}
_SINGLE_PROCESS = LauncherInfo("python", 0, 1, 0, 1, 0, 1)


def read_launcher_info(env: Mapping[str, str]) -> LauncherInfo:
    """Find which launcher started this process. MPI is not initialised for that."""
    use_mpi = env.get("EZPZ_NB_MPI")  # "1" or "0" if ezpz_nb planned the launch
    if use_mpi != "1" and env.get("TORCHELASTIC_RUN_ID") and env.get("RANK"):
        return _read("torchrun", env)
    parallel = _read_parallel_launcher(env)
    if use_mpi == "1":
        launch = parallel or LauncherInfo("the launcher")
        planned = _number(env, "EZPZ_NB_WORLD_SIZE", 1)
        return replace(launch, mpi=True, world_size=planned or launch.world_size)
    if env.get("RANK") and env.get("WORLD_SIZE"):
        plain = _read("variables", env)
        # If WORLD_SIZE exceeds the launcher's size, one of the launcher's tasks spawned these ranks.
        # Otherwise RANK and WORLD_SIZE are stale values, inherited from a parent process.
        if parallel is None or use_mpi == "0" or (plain.world_size or 1) > (parallel.world_size or 1):
            return plain
    if parallel is None:
        return _SINGLE_PROCESS
    return replace(parallel, mpi=False) if use_mpi == "0" else parallel


def rendezvous_name(launch: LauncherInfo, env: Mapping[str, str]) -> str | None:
    """A name that all ranks of this launch share with no other launch."""
    id_variables = _LAUNCH_IDS.get(launch.name)
    if id_variables is None:
        return None
    ids = [env[name] for name in id_variables if env.get(name)]
    return re.sub(r"[^\w.-]", "_", "-".join([launch.name, *ids]))


def _read_parallel_launcher(env: Mapping[str, str]) -> LauncherInfo | None:
    """Read the variables of mpiexec, srun or the like. Return None if no such launcher is found."""
    name = next((name for name, marker in _MARKERS if env.get(marker)), None)
    if name is None:
        return None
    launch = _read(name, env)
    if name == "srun":
        # A one-task step is a shell or a Jupyter server, whose children must not initialise MPI.
        has_pmi = bool(env.get("PMI_RANK") or env.get("PMIX_RANK")) and launch.world_size != 1
        return replace(launch, mpi=has_pmi, local_world_size=_slurm_tasks_here(env, launch.node_index))
    return replace(launch, mpi=name != "horovodrun")


def _read(name: str, env: Mapping[str, str]) -> LauncherInfo:
    variables = dict(zip(_FIELDS, _VARIABLES[name].split()))
    values = {
        field: _number(env, variable, 0 if field.endswith(("rank", "index")) else 1)
        for field, variable in variables.items()
    }
    rank = values.pop("rank") or 0
    size = values["world_size"]
    if size is not None and rank >= size:
        raise UsageError(
            f"{variables['rank']}={rank} does not fit {variables['world_size']}={size}: "
            "correct or unset these environment variables."
        )
    return LauncherInfo(name, rank, mpi=False, **values)


def _number(env: Mapping[str, str], variable: str, least: int) -> int | None:
    text = env.get(variable, "").strip()
    # -1 is how torch's and Hugging Face's scripts say "not distributed".
    return None if text in ("", "-1") else whole_number(text, f"The variable {variable}", least)


def _slurm_tasks_here(env: Mapping[str, str], node_index: int | None) -> int | None:
    """Return this node's entry of SLURM_STEP_TASKS_PER_NODE, which looks like `2(x3),1`."""
    nodes_seen = 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "")):
        nodes_seen += int(repeats or 1)
        if node_index is not None and node_index < nodes_seen:
            return int(tasks)
    return None
