"""Complete training programs: `ezpz_nb.examples.fsdp`, and what it shares with `ezpz_nb.test_dist`."""

from ezpz_nb import _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(__name__)
