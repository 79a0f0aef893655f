"""Explains the failure of a script that starts its own ranks with `mp.spawn`, on ranks that exist already.

The call is not refused beforehand, because workers that have another purpose, or a port of their own, work.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from ezpz_nb.protocol.errors import UsageError

_CAUSE = "The workers of mp.spawn found the port of their process group in use"
_REMEDY = (
    "call the worker's function directly, with RANK and WORLD_SIZE from os.environ, and let "
    "ezpz_nb.setup_torch() take the place of init_process_group and of setting MASTER_ADDR and MASTER_PORT"
)
UNDER_LAUNCH = (
    f"{_CAUSE}, as happens when a script that starts its own ranks is run once for each rank. "
    f"Run it with plain `python`, or {_REMEDY}."
)
_IN_A_CELL = (
    f"{_CAUSE}, as happens when code that starts its own ranks runs on the cluster's ranks. "
    f"Run the script with `!python` in a cell of the notebook, or {_REMEDY}."
)
_IN_USE = re.compile(r"EADDRINUSE|address already in use", re.IGNORECASE)
_MAKING_A_GROUP = re.compile(r"\bin (init_process_group|setup_torch)$", re.MULTILINE)


def is_port_conflict(error: BaseException) -> bool:
    """torch gives the worker's traceback only as text."""
    if type(error).__name__ != "ProcessRaisedException":
        return False
    return bool(_IN_USE.search(str(error)) and _MAKING_A_GROUP.search(str(error)))


def watch() -> None:
    from torch.multiprocessing import ProcessContext

    join = ProcessContext.join

    @functools.wraps(join)
    def join_and_explain(context: Any, *arguments: Any, **options: Any) -> bool:
        try:
            return join(context, *arguments, **options)
        except KeyboardInterrupt:
            # A terminal's Ctrl-C would reach the workers too. Here they would go on, and hold their port.
            for process in context.processes:
                process.terminate()
            raise
        except Exception as error:
            if is_port_conflict(error):
                raise UsageError(_IN_A_CELL) from None
            raise

    ProcessContext.join = join_and_explain  # type: ignore[method-assign,assignment]
