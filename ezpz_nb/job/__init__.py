"""From the job's allocation to the command that starts its ranks.

Nothing here imports torch or loads MPI, and every name loads on first use.
"""

import sys

from ezpz_nb import _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(__name__)

# Pickles written by 0.1.0 look for Allocation, LaunchOptions, LaunchPlan and their parts in these modules.
for _module in ("allocation", "mpi", "options", "plan"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]
