"""Trouble in the background is told once, and never stops training."""

from __future__ import annotations

import contextlib

from ezpz_nb.dist.logs import notice

_told: set[object] = set()


def warn_once(message: str, topic: object = None) -> None:
    topic = message if topic is None else topic
    if topic not in _told:
        _told.add(topic)
        warn(message)


def warn(message: str) -> None:
    # Not `warnings`: a filter could turn this into an exception in the training loop.
    with contextlib.suppress(OSError, ValueError):
        notice(message)


def explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("wandb", "tensorboard", "mlflow"):
        return f"{error.name} is not installed (pip install {error.name})."
    return f"{type(error).__name__}: {error}"
