"""Separates the environment variables of a job from those that an earlier launch set for one process.

The small parent process of every rank imports this module, so it has no top-level imports, to start fast.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Mapping, MutableMapping

# The innermost launcher first: under mpiexec in a Slurm job, Slurm's variables describe mpiexec's proxies.
_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PALS_RANKID",
    "PMIX_RANK",
    "JSM_NAMESPACE_RANK",
    "FLUX_TASK_RANK",
    "RANK",
    "SLURM_PROCID",
)

_STALE_NAMES = frozenset(
    """
    RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR MASTER_PORT
    MPI_LOCALRANKID MPI_LOCALNRANKS HYDI_CONTROL_FD MPIR_CVAR_CH3_INTERFACE_HOSTNAME OMPI_UNIVERSE_SIZE
    PALS_RANKID PALS_LOCAL_RANKID PALS_LOCAL_SIZE PALS_NODEID PALS_APID PALS_APINFO PALS_SPOOL_DIR PALS_FD
    FLUX_TASK_RANK EZPZ_NB_WORLD_SIZE EZPZ_NB_MPI EZPZ_NB_ADDRESS EZPZ_NB_RENDEZVOUS
    EZPZ_NB_MPI_FIRST EZPZ_NB_JOB_GPUS
    """.split()  # noqa: SIM905
)
_STALE_PREFIXES = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_ess_",
    "TORCHELASTIC_",
    "JSM_NAMESPACE_",
)
_SITE_SETTINGS = ("PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX", "PMI_MMAP_", "PMI_NO_")

_SLURM_TASK_NAMES = ("PROCID", "LOCALID", "NTASKS", "NPROCS", "NTASKS_PER_NODE", "GTIDS")


def launcher_rank(environ: Mapping[str, str]) -> int | None:
    """Return the rank that the launcher gave this process, without loading MPI."""
    without_mpi = environ.get("EZPZ_NB_MPI") == "0"
    names = ("RANK",) if without_mpi else _RANK_VARIABLES
    for name in names:
        if environ.get(name, "").isdecimal():
            return int(environ[name])
    return None


def drop_foreign_task(environ: MutableMapping[str, str], rank: int | None, world_size: int | None) -> None:
    """Remove Slurm's task variables unless they describe this rank.

    Under mpiexec they describe mpiexec's proxy process, and libraries would mistake its number for the rank.
    """
    if (environ.get("SLURM_PROCID"), environ.get("SLURM_NTASKS")) != (str(rank), str(world_size)):
        for name in _SLURM_TASK_NAMES:
            environ.pop(f"SLURM_{name}", None)


def load_mpi_first(environ: MutableMapping[str, str]) -> None:
    """Load MPI now, if the plan says that it must come before torch."""
    if environ.pop("EZPZ_NB_MPI_FIRST", None):
        from mpi4py import MPI  # noqa: F401


def without_stale(environ: Mapping[str, str], job_variables: Container[str]) -> dict[str, str]:
    """Return `environ` without the variables of the caller's own rank, job step, or unused job."""

    def is_stale(name: str) -> bool:
        # srun reads most SLURM_* variables as options, so those of the caller's own step must not reach it.
        if name.startswith(("SLURM_", "SRUN_")) and not name.startswith("SLURM_CONF"):
            return name not in job_variables
        if name.startswith(_SITE_SETTINGS):
            return False
        return name in _STALE_NAMES or name.startswith(_STALE_PREFIXES)

    return {name: value for name, value in environ.items() if not is_stale(name)}
