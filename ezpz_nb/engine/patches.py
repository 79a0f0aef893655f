"""What a rank changes in Python and in other packages, so that code runs as it does elsewhere."""

from __future__ import annotations

from ezpz_nb.engine.execution import redefinitions
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.workers import send_cell_code_to_workers
from ezpz_nb.engine.integrations import environment, lightning, transformers


def install(shell: ZMQRankShell) -> None:
    environment.imitate_torchrun("ezpz_nb")
    environment.hide_launcher()
    lightning.watch()
    transformers.watch()
    send_cell_code_to_workers()
    redefinitions.watch(shell)
