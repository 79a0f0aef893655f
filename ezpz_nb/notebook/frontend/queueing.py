"""Lets a cell that was sent after Stop run. It wraps private parts of ipykernel.

When a cell fails, the kernel discards all the cells that wait behind it, so that Run All ends. A stopped
cell fails only once its ranks have recovered, and by then the user may have sent the next one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

# Stop reaches the kernel by another path than cells do, and may take a little longer.
_SLACK_SECONDS = 0.1


def keep_cells_sent_after_stop(kernel: Any, stopped_at: Callable[[], float | None]) -> None:
    """`stopped_at` gives the time at which Stop was pressed in the latest cell, if it was."""
    if not hasattr(kernel, "_aborting"):
        return
    set_parent = kernel.set_parent
    # A front end's clock is not ours. The shortest delay seen from it stands for the difference.
    offsets: dict[str, float] = {}
    began = 0.0

    def note(header: dict[str, Any]) -> None:
        nonlocal began
        if header.get("msg_type") != "execute_request" or not isinstance(header.get("date"), datetime):
            return
        sent, now, session = header["date"].timestamp(), time.time(), header.get("session", "")
        offset = offsets[session] = min(offsets.get(session, now - sent), now - sent)
        stop = stopped_at()
        if kernel._aborting and stop and began < stop < sent + offset + _SLACK_SECONDS:
            kernel._aborting = False
        if not kernel._aborting:
            began = now

    def set_parent_and_note(ident: Any, parent: dict[str, Any], channel: str = "shell") -> None:
        set_parent(ident, parent, channel)
        note(parent.get("header", {}))

    note(kernel.get_parent("shell").get("header", {}))
    kernel.set_parent = set_parent_and_note
