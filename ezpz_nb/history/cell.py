"""The hooks through which a notebook's rank runs the metrics of one cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ezpz_nb.compat.store import compare_set
from ezpz_nb.dist import world
from ezpz_nb.history import run
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.protocol.metrics import RunFile

_packs_at_begin = 0
_ranks: Sequence[int] = ()


def connect(publish: Callable[[dict[str, Any]], None]) -> None:
    """Once, after the process group is up. `publish` takes rank 0's snapshots to the kernel."""
    service.publish, service.busy = publish, False
    service.cluster = compare_set(world.default_store(), "ezpz_nb/cluster", "", service.cluster)
    service.start()


def begin(cell_id: int, ranks: Sequence[int]) -> None:
    """Before a cell: on the ranks that run it, and always on rank 0."""
    global _packs_at_begin, _ranks
    _packs_at_begin, _ranks = service.packs, ranks
    service.begin(cell_id, ranks)
    run.forget_default()


def ranks_in_cell() -> Sequence[int]:
    return _ranks


def end() -> int:
    """After a cell. Returns a receipt for `collect`, which is 0 if this rank logged nothing."""
    logged = bool(service.pending) or service.packs != _packs_at_begin
    if logged:
        service.flush()
    service.end()
    return service.receipt() if logged else 0


def collect(receipts: dict[int, int], timeout: float) -> list[RunFile]:
    """On rank 0, once all ranks have ended: write all that they logged, and publish the last snapshot."""
    service.collect(receipts, timeout)
    return service.gatherer.late_files()


def set_step_hook(hook: Callable[[int], None] | None) -> None:
    """Have every `log` and `History.update` call `hook(step)` on its own thread, after recording."""
    service.step_hook = hook
