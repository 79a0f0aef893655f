# The public names, for type checkers and for `__init__.py`, which loads each on first use.

from ezpz_nb.examples import fsdp as fsdp
from ezpz_nb.ezpz_names.world import get_example_outdir as get_example_outdir
