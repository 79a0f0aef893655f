"""Placement, devices, process groups and the parallel mesh.

Importing this package loads neither torch nor MPI: each function imports what it needs.
"""

from ezpz_nb import _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(__name__)
__all__.remove("get_backend")  # `import *` must not hide `ezpz_nb.get_backend`, which is another function
