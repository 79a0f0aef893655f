"""Finds the hosts of a scheduler's job, builds the command that starts ranks on them, and submits jobs.

Nothing here imports torch or loads MPI, and every name loads on first use.
"""

from ezpz_nb import _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(__name__)
