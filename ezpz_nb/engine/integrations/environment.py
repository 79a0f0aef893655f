"""Gives a rank the variables that torchrun would, and keeps its children from MPI's launcher."""

from __future__ import annotations

import contextlib
import os
import re

from ezpz_nb.dist import get_placement, mpi

# These lead to the launcher. Those that only tell a rank or a size stay, since code reads them.
_LAUNCHER_ACCESS = re.compile(
    r"PMI_(FD|PORT|ID|CONTROL_|KVS|JOBID|SHARED_SECRET)|PMIX_(NAMESPACE|ID|SERVER_|DSTORE_|GDS_)|HYDI_CONTROL_FD"
    r"|OMPI_MCA_(ess|orte_(ess_|\w+_uri|launch|\w+_session_dir|app_num|num_nodes|precondition)|pmix)"
    r"|OMPI_FILE_LOCATION|PRTE_LAUNCHED|PALS_(APID|APINFO|FD)"
)


def imitate_torchrun(run_id: str) -> None:
    """Set-up has exported the rest. Lightning, for one, finds the ranks by these."""
    place = get_placement()
    os.environ.update(
        GROUP_RANK=str(place.node_index),
        GROUP_WORLD_SIZE=str(place.num_nodes),
        ROLE_NAME="default",
        ROLE_RANK=str(place.rank),
        ROLE_WORLD_SIZE=str(place.world_size),
        TORCHELASTIC_RUN_ID=run_id,
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_MAX_RESTARTS="0",
    )


def hide_launcher() -> None:
    """MPI has read these. A child that found them would claim this rank's place, and wait for good."""
    if mpi.running_world() is None:
        return
    with contextlib.suppress(KeyError, ValueError, OSError):
        os.set_inheritable(int(os.environ["PMI_FD"]), False)
    for name in filter(_LAUNCHER_ACCESS.match, list(os.environ)):
        del os.environ[name]
