"""The kept clusters as the panel gets them. The page also calls this in a kernel without the magics."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from ezpz_nb.notebook import kept

_FRESH_SECONDS = 5.0
_states: dict[str, str] = {}
_asked_at: dict[str, float] = {}


def _ask(cluster: kept.KeptCluster) -> None:
    state = "state unknown"
    with contextlib.suppress(Exception):  # it may end meanwhile, and a traceback would land under some cell
        state = cluster.state()
    _states[cluster.name], _asked_at[cluster.name] = state, time.monotonic()


def _latest_state(cluster: kept.KeptCluster) -> str | None:
    """Ranks can take seconds to answer, so they are asked on the side."""
    if time.monotonic() - _asked_at.get(cluster.name, float("-inf")) > _FRESH_SECONDS:
        _asked_at[cluster.name] = float("inf")
        threading.Thread(target=_ask, args=(cluster,), name="ezpz_nb kept", daemon=True).start()
    return _states.get(cluster.name)


def describe_kept() -> list[dict[str, Any]]:
    """This notebook's come first, the latest at the top."""
    try:
        waiting = sorted(kept.waiting(), key=lambda each: (each.is_ours, each.name), reverse=True)
    except OSError:
        return []
    for name in _states.copy().keys() - {each.name for each in waiting}:
        _states.pop(name, None)
        _asked_at.pop(name, None)
    return [
        {
            "name": each.name,
            "size": each.size,
            "notebook": each.notebook,
            "ours": each.is_ours,
            "seconds_left": each.seconds_left,
            "state": _latest_state(each),
        }
        for each in waiting
    ]


def for_page() -> Any:
    """As the value of a user expression, which travels as a display."""
    from IPython.display import JSON

    return JSON(describe_kept())
