"""Metrics: logged on any rank, gathered and written by rank 0."""

import sys

from ezpz_nb.history.run import History, log
from ezpz_nb.history.sinks import tracker
from ezpz_nb.history.sinks.wandb_setup import setup_wandb

__all__ = ["History", "log", "setup_wandb"]

sys.modules[f"{__name__}.tracker"] = tracker  # a History that 0.1.0 pickled looks for its Tracker there
