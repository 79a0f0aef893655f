"""Decides which of the cells that wait behind a stopped one run. It wraps private parts of ipykernel.

When a cell fails, the kernel discards all the cells that wait behind it, so that Run All ends. A stopped
cell fails only once its ranks have recovered, and by then the user may have sent the next one. That one runs.

None runs in a kernel that is shutting down. ipykernel 7 fails to discard them then, and the rest of a
Run All could change or stop the ranks that are kept for the next kernel.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from ezpz_nb.session.execution.receipts import is_shutting_down

# Stop reaches the kernel by another path than cells do, and may take a little longer.
_SLACK_SECONDS = 0.1


def run_cells_sent_after_stop(kernel: Any, stopped_at: Callable[[], float | None]) -> None:
    """`stopped_at` gives the time at which Stop was pressed in the latest cell, if it was."""
    if not hasattr(kernel, "_aborting"):
        return
    set_parent = kernel.set_parent
    # A front end's clock may differ from ours. The shortest delay of its messages estimates by how much.
    offsets: dict[str, float] = {}
    cell_began_at = 0.0

    def note(header: dict[str, Any]) -> None:
        nonlocal cell_began_at
        if header.get("msg_type") != "execute_request" or not isinstance(header.get("date"), datetime):
            return
        now = time.time()
        session = header.get("session", "")
        delay = now - header["date"].timestamp()
        offsets[session] = min(offsets.get(session, delay), delay)
        sent_at = header["date"].timestamp() + offsets[session]
        stop = stopped_at()
        if kernel._aborting and stop and cell_began_at < stop < sent_at + _SLACK_SECONDS:
            kernel._aborting = False
        if not kernel._aborting:
            cell_began_at = now

    def set_parent_and_note(ident: Any, parent: dict[str, Any], channel: str = "shell") -> None:
        set_parent(ident, parent, channel)
        note(parent.get("header", {}))
        if is_shutting_down():
            kernel._aborting = True

    note(kernel.get_parent("shell").get("header", {}))
    kernel.set_parent = set_parent_and_note
