"""Carries what a framework logs into a run of its own, for the chart and `%ezpz_metrics`."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Mapping
from typing import Any

import torch


class _Run:
    def __init__(self, framework: str, cell: Any) -> None:
        from ezpz_nb.history import History

        self.cell = cell
        self.history = History(name=framework, backends=[])
        self.epoch_noted_at: int | None = None


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()  # each trainer's latest


def run_of(trainer: Any) -> Any:
    return _runs.get(trainer)


def go_on_in(trainer: Any, run: Any) -> None:
    """A snapshot has brought back the trainer, and its run apart from it."""
    from ezpz_nb.history.pipeline.service import service

    if run is not None:
        run.cell = service.prefix
        _runs[trainer] = run


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real)


def record(trainer: Any, framework: str, metrics: Mapping[str, Any], step: int | None) -> None:
    """What is no number, such as a sample of text, stays with the framework's own loggers."""
    from ezpz_nb.history import automatic  # a kernel that pushes a tensor has no need of these
    from ezpz_nb.history.pipeline.service import service

    if not automatic.is_enabled():
        return
    # The run is made even if there are no metrics. Ranks match their runs by the order in which they made
    # them, and some trainers log on rank 0 alone.
    if trainer not in _runs or _runs[trainer].cell != service.prefix:
        _runs[trainer] = _Run(framework, service.prefix)
    run = _runs[trainer]
    row = {str(key): value for key, value in metrics.items() if _is_number(value)}
    if "epoch" in row and step is not None:
        if run.epoch_noted_at == step:  # every report has it, and a repeated metric would start a new row
            del row["epoch"]
        run.epoch_noted_at = step
    if row:
        run.history.update(row, step)
