"""Other places that metrics can go. A sink has two methods: `log(row, step)` and `finish()`."""

from __future__ import annotations

import numbers
from pathlib import Path
from typing import Any

from ezpz_nb.history.sinks import wandb_setup


class WandbSink:
    """Logs to the open W&B run, or starts one, which it then also finishes."""

    def __init__(self, project: str | None, config: Any, name: str | None) -> None:
        self._run = wandb_setup.active_run()
        self.owned = self._run is None
        self._defined: set[str] = set()
        if self.owned:
            self._run = wandb_setup.start_run(project, config, name)
        else:
            wandb_setup.add_config(self._run, config)

    def log(self, row: dict[str, Any], step: int | None) -> None:
        if step is None:
            self._run.log(row)
            return
        # W&B drops a row whose own step goes back. An axis of ours lets ranks lag and epochs start again.
        for key in row.keys() - self._defined:
            self._defined.add(key)
            if "*" not in key:  # W&B would read a pattern
                self._run.define_metric(key, step_metric="step")
        self._run.log({**row, "step": step})

    def finish(self) -> None:
        if self.owned:
            self._run.finish()


class TensorBoardSink:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), flush_secs=5)
        self._step = 0

    def log(self, row: dict[str, Any], step: int | None) -> None:
        self._step = self._step if step is None else step
        for key, value in row.items():
            if isinstance(value, str):
                self._writer.add_text(key, value, self._step)
            elif isinstance(value, numbers.Real):
                self._writer.add_scalar(key, value, self._step)

    def finish(self) -> None:
        self._writer.close()
