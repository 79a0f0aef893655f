"""Another name for `ezpz_nb.dist`, as in ezpz."""

from ezpz_nb.dist import *  # noqa: F403
