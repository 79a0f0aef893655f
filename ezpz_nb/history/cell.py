"""What a notebook's rank calls before and after each cell, so that the cell's metrics reach the kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ezpz_nb.compat.store import compare_set
from ezpz_nb.dist import world
from ezpz_nb.history import run
from ezpz_nb.history.pipeline.service import new_cluster_id, service
from ezpz_nb.protocol.metrics import RunFile

_pack_counter_at_begin = 0
_ranks: Sequence[int] = ()


def connect(publish: Callable[[dict[str, Any]], None]) -> None:
    """Call once, after the process group is up. `publish` takes rank 0's dashboard data to the kernel."""
    service.publish = publish
    service.busy = False
    # All ranks take the cluster id of the first one to get here. It is drawn now, and not at import, because
    # the ranks of several launches may be forked from one import.
    service.cluster = compare_set(world.default_store(), "ezpz_nb/cluster", "", new_cluster_id())
    service.start()


def begin(cell_id: int, ranks: Sequence[int], prefix: str = "") -> None:
    """Call before a cell, on the ranks that run it, and always on rank 0.

    `prefix` is that of an earlier cell's runs, if this cell goes on with that one.
    """
    global _pack_counter_at_begin, _ranks
    _pack_counter_at_begin = service.pack_counter
    _ranks = ranks
    service.begin(cell_id, ranks, prefix)
    run.set_default(None)


def ranks_in_cell() -> Sequence[int]:
    return _ranks


def end() -> int:
    """Call after a cell. Returns a receipt for `collect`, which is 0 if this rank logged nothing."""
    logged = bool(service.pending) or service.pack_counter != _pack_counter_at_begin
    if logged:
        service.flush()
    service.end()
    return service.receipt() if logged else 0


def collect(receipts: dict[int, int], timeout: float) -> list[RunFile]:
    """Call on rank 0 once all ranks have ended: write all that they logged, and update the dashboard.

    Returns the state of the files that a full disk has delayed.
    """
    service.collect(receipts, timeout)
    return service.gatherer.late_files()


def set_step_hook(hook: Callable[[int], None] | None) -> None:
    """Have every `log` and `History.update` call `hook(step)` on its own thread, after recording."""
    service.step_hook = hook
