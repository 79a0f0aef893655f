"""Metrics: logged on any rank, gathered and written by rank 0."""

from ezpz_nb.history.run import History, log
from ezpz_nb.history.sinks.wandb_setup import setup_wandb

__all__ = ["History", "log", "setup_wandb"]
