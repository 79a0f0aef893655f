"""Other places that metrics can go. A sink has two methods: `log(row, step)` and `finish()`."""

from __future__ import annotations

import numbers
from functools import partial
from pathlib import Path
from typing import Any

from ezpz_nb.history.sinks import wandb_setup
from ezpz_nb.history.sinks.mlflow_sink import MlflowSink


class WandbSink:
    """Logs to the open W&B run, or starts one, which it then also finishes."""

    def __init__(self, project: str | None, config: Any, name: str | None, **run_options: Any) -> None:
        self._run = wandb_setup.active_run()
        self.owned = self._run is None
        self._defined: set[str] = set()
        if self.owned:
            self._run = wandb_setup.start_run(project, config, name, **run_options)
        else:
            wandb_setup.add_config(self._run, config)
        run = self._run
        self.reopen = partial(WandbSink, run.project, None, None, entity=run.entity or None, run_id=run.id)

    def log(self, row: dict[str, Any], step: int | None) -> None:
        if step is None:
            self._run.log(row)
            return
        # W&B drops a row if its built-in step goes back, as with a late rank or a new epoch.
        # So each metric is plotted against a metric named "step" instead.
        for key in row.keys() - self._defined:
            self._defined.add(key)
            if "*" not in key:  # W&B would read the name as a glob
                self._run.define_metric(key, step_metric="step")
        self._run.log({**row, "step": step})

    def watch(self, model: Any, **options: Any) -> None:
        self._run.watch(model, **options)

    def finish(self) -> None:
        if self.owned:
            self._run.finish()


class TensorBoardSink:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), flush_secs=5)
        self._step = 0
        self.reopen = partial(TensorBoardSink, folder.absolute())

    def log(self, row: dict[str, Any], step: int | None) -> None:
        if step is not None:
            self._step = step
        for key, value in row.items():
            if isinstance(value, str):
                self._writer.add_text(key, value, self._step)
            elif isinstance(value, numbers.Real):
                self._writer.add_scalar(key, value, self._step)

    def finish(self) -> None:
        self._writer.close()


class Reopened:
    """A built-in sink from a snapshot. It opens with its first row, so an unused one creates nothing."""

    def __init__(self, reopen: partial[Any]) -> None:
        self.reopen = reopen
        self._sink: Any = None
        self._tried = False

    def log(self, row: dict[str, Any], step: int | None) -> None:
        if not self._tried:
            self._tried = True
            self._sink = self.reopen()
        if self._sink is not None:
            self._sink.log(row, step)

    def finish(self) -> None:
        if self._sink is not None:
            self._sink.finish()


_BUILT_IN = (WandbSink, TensorBoardSink, MlflowSink, Reopened)


def kind_of(sink: Any) -> Any:
    return sink.reopen.func if isinstance(sink, _BUILT_IN) else type(sink)


def prefer_open(restored: list[Any], in_use: list[Any]) -> list[Any]:
    """Return the `restored` sinks, each replaced by the built-in sink of its kind if one is in use."""
    open_by_kind = {kind_of(sink): sink for sink in in_use if isinstance(sink, _BUILT_IN)}
    return [open_by_kind.get(kind_of(sink), sink) for sink in restored]


def for_snapshot(sink: Any) -> Any:
    """A sink of the user's own is pickled as it is."""
    return Reopened(sink.reopen) if isinstance(sink, _BUILT_IN) else sink
