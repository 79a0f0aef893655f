"""Warnings about metrics. They are printed and not raised, so that they never stop training."""

from __future__ import annotations

import contextlib

from ezpz_nb.dist.logs import notice

_warned_of: set[object] = set()


def warn_once(message: str, topic: object = None) -> None:
    """Warn once for each `topic`, which is by default the message itself."""
    if topic is None:
        topic = message
    if topic not in _warned_of:
        _warned_of.add(topic)
        warn(message)


def warn(message: str) -> None:
    # Not `warnings`: a filter could turn this into an exception in the training loop.
    with contextlib.suppress(OSError, ValueError):
        notice(message)


def describe_failed_start(sink_name: str, error: Exception) -> str:
    return f"Training goes on without {sink_name}, which did not start: {explain(error)}"


def explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("wandb", "tensorboard", "mlflow"):
        return f"{error.name} is not installed (pip install {error.name})."
    return f"{type(error).__name__}: {error}"
