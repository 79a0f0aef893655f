"""The notebook's thread during a cell: it passes on Stop, asks the user for input, and otherwise waits."""

from __future__ import annotations

import contextlib
import getpass
import queue
import time
from functools import partial

from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError
from ezpz_nb.protocol.events import Prompt
from ezpz_nb.session.execution.cell import Cell, CellResult
from ezpz_nb.session.execution.coordinator import Coordinator
from ezpz_nb.session.execution.exchange import alone
from ezpz_nb.session.execution.receipts import is_shutting_down
from ezpz_nb.session.execution.running import SECOND_STOP_SECONDS
from ezpz_nb.system.shell import current_shell

_SHUTDOWN_SECONDS = 0.5


def send(coordinator: Coordinator, cell: Cell) -> None:
    ranks = coordinator.ranks
    with alone(ranks):
        ranks.owner.run(coordinator.submit(cell))
    if cell.is_kept and cell.may_restart:
        ClusterDir(ranks.transport.directory).note_cell(
            {**cell.details(), "environment": coordinator.changed_variables}
        )


def submit(coordinator: Coordinator, cell: Cell) -> CellResult | None:
    """Run a cell, and wait for it unless it is a background one."""
    owner = coordinator.ranks.owner
    try:
        send(coordinator, cell)
        return None if cell.background else _wait(coordinator, cell)
    except KeyboardInterrupt:  # Stop came before the wait began, or while it was passing on an earlier one
        _leave_cell_if_restarting(coordinator, cell)
        stops = 2 if cell.stopped_at else 1
        cell.stopped_at = cell.stopped_at or time.time()
        if not owner.call(partial(coordinator.interrupt, cell)):
            raise
        return attend(coordinator, cell, stops)


def attend(coordinator: Coordinator, cell: Cell, stops: int = 0) -> CellResult:
    """Bring a cell to the foreground, and wait for it."""
    coordinator.ranks.owner.post(partial(coordinator.ranks.change.cell_moved, background=False))
    return _wait(coordinator, cell, stops)


def _wait(coordinator: Coordinator, cell: Cell, stops: int = 0) -> CellResult:
    ranks = coordinator.ranks
    while cell.outcome is None:
        try:
            # After a second Stop the user gets the prompt back, even if a repair hangs.
            timeout = None if stops < 2 else 3 * SECOND_STOP_SECONDS
            if prompt := cell.prompts.get(timeout=timeout):
                ranks.owner.post(partial(coordinator.answer, cell, prompt.key, _ask_user(prompt)))
        except KeyboardInterrupt:
            _leave_cell_if_restarting(coordinator, cell)
            stops += 1
            cell.stopped_at = cell.stopped_at or time.time()
            ranks.owner.post(partial(coordinator.interrupt, cell))
        except queue.Empty:
            ranks.owner.post(partial(ranks.change.cell_moved, background=True))
            raise CellInterrupted(
                "The ranks are still recovering. Use %ezpz_cluster wait, or restart --keep-variables."
            ) from None
    cell.reported = True
    cell.prompts.put(None)  # for any other thread that waits
    if isinstance(cell.outcome, Exception):
        raise cell.outcome
    return cell.outcome


def kernel_is_restarting() -> bool:
    """Whether the latest interrupt was the one that Jupyter sends before a shutdown, and not a Stop."""
    if not hasattr(current_shell(), "kernel"):
        return False
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    with contextlib.suppress(KeyboardInterrupt):
        while not is_shutting_down() and time.monotonic() < deadline:
            time.sleep(0.01)
    return is_shutting_down()


def _leave_cell_if_restarting(coordinator: Coordinator, cell: Cell) -> None:
    if cell.is_kept and not cell.stopped_at and kernel_is_restarting() and coordinator.accepted(cell):
        raise EzpzError(
            "The kernel is shutting down, and the cell goes on: %ezpz_cluster attach finds it."
        ) from None


def _ask_user(prompt: Prompt) -> str | None:
    try:
        return getpass.getpass(prompt.text) if prompt.kind == "password" else input(prompt.text)
    except (EOFError, NotImplementedError, OSError):  # nbconvert, or a script without a terminal
        return None
