"""The kept clusters as the panel gets them. The page also calls this in a kernel without the magics."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from dataclasses import dataclass
from typing import Any

from ezpz_nb.session import kept

_FRESH_SECONDS = 5.0
_QUEUED_FRESH_SECONDS = 15.0  # each refresh asks the scheduler twice


@dataclass
class _CachedState:
    """What was last learnt of a cluster. An answer can take seconds, so a thread asks for it."""

    is_waiting: bool = False
    state: str | None = None
    answered_at: float = -math.inf  # infinite while a thread is asking

    def refresh(self, cluster: kept.KeptCluster) -> None:
        fresh_seconds = _QUEUED_FRESH_SECONDS if cluster.is_queued else _FRESH_SECONDS
        if time.monotonic() - self.answered_at > fresh_seconds:
            self.answered_at = math.inf
            threading.Thread(target=self._ask, args=(cluster,), name="ezpz_nb kept", daemon=True).start()

    def _ask(self, cluster: kept.KeptCluster) -> None:
        state = "state unknown"
        with contextlib.suppress(Exception):  # it may end meanwhile, and a traceback would land in some cell
            self.is_waiting = cluster.is_waiting()
            if self.is_waiting:
                state = cluster.state()
        self.state = state
        self.answered_at = time.monotonic()


_cache: dict[str, _CachedState] = {}


def _is_waiting(cluster: kept.KeptCluster, may_block: bool) -> bool:
    is_new = cluster.name not in _cache
    cached = _cache.setdefault(cluster.name, _CachedState())
    if not cluster.is_in_job or (is_new and may_block):
        cached.is_waiting = cluster.is_waiting()
    if not cached.is_waiting:
        cached.state = None
    if cached.is_waiting or cluster.is_in_job:
        cached.refresh(cluster)
    return cached.is_waiting


def describe_kept(may_block: bool = False) -> list[dict[str, Any]]:
    """This notebook's come first, the latest at the top. One in a job may show only in a later answer."""
    try:
        recorded = sorted(kept.recorded(), key=lambda each: (each.is_ours, each.name), reverse=True)
        waiting = [each for each in recorded if _is_waiting(each, may_block)]
    except OSError:
        return []
    for name in _cache.copy().keys() - {each.name for each in recorded}:
        _cache.pop(name, None)
    return [
        {
            "name": each.name,
            "size": each.size,
            "notebook": each.notebook,
            "ours": each.is_ours,
            "seconds_left": each.seconds_left,
            "state": _cache.get(each.name, _CachedState()).state,
        }
        for each in waiting
    ]


def for_page() -> Any:
    """Return the list for a user expression, whose value Jupyter sends as display data."""
    from IPython.display import JSON

    return JSON(describe_kept(may_block=True))  # the page does not ask again after an empty answer
