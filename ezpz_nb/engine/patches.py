"""What a rank changes in Python and in other packages, so that code runs as it does elsewhere."""

from __future__ import annotations

from ezpz_nb.engine.execution import redefinitions
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.workers import send_cell_code_to_workers


def install(shell: ZMQRankShell) -> None:
    send_cell_code_to_workers()
    redefinitions.watch(shell)
