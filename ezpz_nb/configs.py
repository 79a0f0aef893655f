"""ezpz's `configs`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.ezpz_names.configs import load_ds_config
from ezpz_nb.job.queries import PathLike, get_scheduler

__all__ = ["PathLike", "get_scheduler", "load_ds_config"]
