"""ezpz's `data`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.data import vision

__all__ = ["vision"]
