"""Metrics: logged on any rank, gathered and written by rank 0."""

from ezpz_nb.history.run import History, log
from ezpz_nb.history.sinks.mlflow_sink import setup_mlflow
from ezpz_nb.history.sinks.wandb_setup import setup_wandb, verify_wandb
from ezpz_nb.history.stopwatch import StopWatch

__all__ = ["History", "StopWatch", "log", "setup_mlflow", "setup_wandb", "verify_wandb"]
