"""Carries what a framework logs into a run of its own, for the chart and `%ezpz_metrics`."""

from __future__ import annotations

import numbers
import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ezpz_nb.history import History
from ezpz_nb.history.pipeline.service import service

# For each trainer, the cell in which it last logged and its run there.
_runs: weakref.WeakKeyDictionary[Any, tuple[int, History]] = weakref.WeakKeyDictionary()


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real)


def record(trainer: Any, framework: str, metrics: Mapping[str, Any], step: int | None) -> None:
    """What is no number, such as a sample of text, stays with the framework's own loggers."""
    if os.environ.get("EZPZ_NB_AUTOLOG", "").strip().lower() in ("0", "false", "no", "off"):
        return
    # Made even for no metrics: ranks tell runs apart by their order, and some log on rank 0 alone.
    if trainer not in _runs or _runs[trainer][0] != service.cell:
        _runs[trainer] = service.cell, History(name=framework, backends=[])
    if row := {str(key): value for key, value in metrics.items() if _is_number(value)}:
        _runs[trainer][1].update(row, step)
