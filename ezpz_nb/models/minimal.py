"""ezpz's `models.minimal`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.ezpz_names.network import SequentialLinearNet

__all__ = ["SequentialLinearNet"]
