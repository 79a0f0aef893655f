"""Brings a script's reports to rank 0 through the job's store: a collective would hang on a failed rank."""

from __future__ import annotations

import contextlib
import itertools
import json
import time

from ezpz_nb import dist
from ezpz_nb.dist import placement, world
from ezpz_nb.dist.logs import notice
from ezpz_nb.protocol.profile import Report
from ezpz_nb.protocol.ranks import name_ranks

_blocks = itertools.count()  # numbers the profiled blocks, which all ranks run in the same order


def gather(report: Report | None, timeout: float) -> dict[int, Report | None]:
    """Rank 0 gets the reports that come within `timeout` seconds, and any other rank only its own."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    reports = {rank: report}
    prefix = f"ezpz_nb/profile/1/{next(_blocks)}"
    if world_size == 1 or not placement.has_group():
        return reports
    missing = set(range(1, world_size))
    with contextlib.suppress(RuntimeError, ValueError):  # the store's host is gone, or a value is not ours
        store = world.default_store()
        if rank != 0:
            store.set(f"{prefix}/{rank}", json.dumps(report))
            store.add(f"{prefix}/{rank}/ready", 1)
            return reports
        deadline = time.monotonic() + timeout
        while missing and time.monotonic() < deadline:
            ready = [peer for peer in sorted(missing) if store.add(f"{prefix}/{peer}/ready", 0)]
            for peer in ready:
                reports[peer] = json.loads(store.get(f"{prefix}/{peer}"))
                store.delete_key(f"{prefix}/{peer}")
                missing.discard(peer)
            if missing:
                time.sleep(0.02)
    if missing and rank == 0:
        notice(f"The profile lacks {name_ranks(missing)}, which did not reach the end of the block in time.")
    return reports
