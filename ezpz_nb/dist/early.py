"""A `broadcast` that also works before `setup_torch`. Scripts use it to agree on an output folder."""

from __future__ import annotations

from typing import Any

from ezpz_nb.dist import collectives, options, placement, world
from ezpz_nb.protocol.ranks import check_rank


def broadcast(obj: Any, root: int = 0) -> Any:
    """Return rank `root`'s object on every rank. Functions and classes defined in a cell work too."""
    if placement.has_group() or placement.world_size() == 1:
        return collectives.broadcast(obj, root)
    check_rank(root, placement.world_size())
    # The group is closed again, so that the script's own set-up still chooses its time-out.
    world.start(None, options.read_timeout(None))
    try:
        obj = collectives.broadcast(obj, root)
        collectives.barrier()  # no rank closes its connections while another still reads
        return obj
    finally:
        world.stop()
