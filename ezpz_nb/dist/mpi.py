"""The little that set-up asks of MPI. Training itself never waits in an MPI call, which Stop cannot free."""

from __future__ import annotations

import os
import sys
from typing import Any

from ezpz_nb.dist.launcher import Launch
from ezpz_nb.protocol.errors import StartError


def connect(launch: Launch) -> Any:
    """Return COMM_WORLD, checked against the launcher; or None where the variables will do."""
    if not launch.mpi:
        return None
    optional = os.environ.get("EZPZ_NB_MPI") != "1" and (launch.name == "srun" or launch.world_size == 1)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if optional:
            return None
        raise StartError(
            f"This process was started by {launch.name}, but mpi4py cannot load an MPI library "
            f'({str(error).splitlines()[0]}). Load your site\'s MPI module, or run "ezpz-nb doctor".'
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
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


def node_identity(comm: Any) -> str:
    """Collective: the lowest rank that shares this one's memory."""
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.Get_rank())
    leader = node.bcast(comm.Get_rank())
    node.Free()
    return str(leader)


def abort_at_exit() -> None:
    """MPI_Finalize waits for the peers, who may be waiting for this failed rank: end the job instead."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
