"""The MPI calls of set-up. Training itself never waits in MPI, because Stop cannot interrupt an MPI call."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from typing import Any

from ezpz_nb.dist.launcher import LauncherInfo
from ezpz_nb.protocol.errors import StartError, UsageError

_MPI_PID_VARIABLE = "EZPZ_NB_MPI_PID"
_LAUNCHERS = re.compile("mpiexec|mpirun|hydra|pmi_proxy|orte|prte|pals|slurmstepd")


def connect(launch: LauncherInfo) -> Any:
    """Return COMM_WORLD, checked against the launcher; or None if the launcher's variables are enough."""
    if not launch.mpi:
        return None
    optional = os.environ.get("EZPZ_NB_MPI") != "1" and (launch.name == "srun" or launch.world_size == 1)
    if optional and running_world() is None:
        return None  # the variables are enough, and MPI can hang on a plugin that does not suit it
    _refuse_if_child_of_a_rank()
    if (launch.local_world_size or 1) > (os.cpu_count() or 1):
        # Ranks that wait in MPICH would otherwise spin, on cores that the ranks still starting need.
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise StartError(
            f"This process was started by {launch.name}, but mpi4py cannot load an MPI library "
            f'({str(error).splitlines()[0]}). Load your site\'s MPI module, or run "ezpz-nb doctor".'
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
    os.environ[_MPI_PID_VARIABLE] = str(os.getpid())
    comm = MPI.COMM_WORLD
    size = comm.Get_size()
    if launch.world_size in (None, size) and (size > 1 or launch.rank == 0):
        return comm
    if optional:
        return None
    started = f"{launch.world_size} processes" if launch.world_size else "several processes"
    if size > 1:
        raise StartError(f'Asked {launch.name} for {started}, but MPI has {size}. Run "ezpz-nb doctor".')
    library = MPI.get_vendor()[0]
    if launch.name == "srun":
        plugin = "pmix" if library == "Open MPI" else "pmi2"
        cause = f"mpi4py loaded {library}, which needs srun --mpi={plugin}"
    else:
        launcher = "MPICH's hydra" if launch.name == "hydra" else launch.name
        cause = f"they were started by {launcher}, and mpi4py loaded {library}"
    raise StartError(f'Started {started}, but each is rank 0 of 1: {cause}. Run "ezpz-nb doctor".')


def _refuse_if_child_of_a_rank() -> None:
    """A child inherits the launcher's variables, and its MPI_Init could end the parent's whole job."""
    rank_pid = os.environ.get(_MPI_PID_VARIABLE)
    if rank_pid in (None, str(os.getpid())):
        return
    import psutil

    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if str(parent.pid) == rank_pid:
                raise UsageError(
                    "This process is the child of an MPI rank, so it cannot be that rank too. In a cell, use "
                    "`%distributed %run script.py`; for a job of its own, use `ezpz-nb launch`."
                )
            if _LAUNCHERS.search(parent.name()):
                return


def running_world() -> Any:
    """COMM_WORLD if MPI is running, else None. Nothing is imported to find out."""
    module: Any = sys.modules.get("mpi4py.MPI")
    running = hasattr(module, "COMM_WORLD") and module.Is_initialized() and not module.Is_finalized()
    return module.COMM_WORLD if running else None


def node_identity(comm: Any) -> str:
    """Collective: return an id for this node, which is the lowest rank that shares this rank's memory."""
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.Get_rank())
    leader = node.bcast(comm.Get_rank())
    node.Free()
    return str(leader)


def abort_at_exit() -> None:
    """MPI_Finalize waits for the peers, who may be waiting for this failed rank: end the job instead."""
    comm = running_world()
    if comm is not None and comm.Get_size() > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
