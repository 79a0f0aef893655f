"""Another name for `ezpz_nb.dist`, as in ezpz. Its names load on first use here too."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ezpz_nb.dist import *  # noqa: F403
else:
    from ezpz_nb.dist import __all__, __dir__, __getattr__  # noqa: F401
