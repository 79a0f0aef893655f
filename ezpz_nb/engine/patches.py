"""What a rank changes in Python and in other packages, so that code runs as it does elsewhere."""

from __future__ import annotations

from ezpz_nb.engine.execution import redefinitions
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.text_bars import use_text_bars
from ezpz_nb.engine.execution.workers import send_cell_code_to_workers
from ezpz_nb.engine.integrations import default_group, environment, spawning
from ezpz_nb.frameworks.lookup import for_each_adapter


def install(shell: ZMQRankShell, touch_torch: bool, with_recovery: bool) -> None:
    if touch_torch:
        default_group.adopt()
        spawning.watch()
    environment.imitate_torchrun("ezpz_nb")
    environment.hide_launcher()
    for_each_adapter(lambda adapter: adapter.install(with_recovery))
    send_cell_code_to_workers(lambda: shell.execution_count)
    use_text_bars()
    redefinitions.watch(shell)
