"""What a script from `ezpz-nb export` calls in place of the magics. It imports this package as `notebook`.

Every rank runs the script. If the notebook has code for its own kernel, rank 0 runs the script in one more
process, which takes the blocks under `in_kernel()` and no others. So that code runs once, and shares no
variables, random state or settings of torch with rank 0.
"""

from ezpz_nb.exported.cells import (
    begin,
    begin_cell,
    finish,
    in_kernel,
    is_rank,
    metrics,
    on_ranks,
    pull,
    push,
    start,
)
from ezpz_nb.exported.commands import (
    change_directory,
    close_figures,
    exit_ends_cell,
    expand,
    require_variables,
    run,
    set_variable,
    shell,
    shell_output,
    show,
    write_file,
)
from ezpz_nb.exported.flags import COMPUTED, read_flags

__all__ = [
    "COMPUTED",
    "begin",
    "begin_cell",
    "change_directory",
    "close_figures",
    "exit_ends_cell",
    "expand",
    "finish",
    "in_kernel",
    "is_rank",
    "metrics",
    "on_ranks",
    "pull",
    "push",
    "read_flags",
    "require_variables",
    "run",
    "set_variable",
    "shell",
    "shell_output",
    "show",
    "start",
    "write_file",
]
