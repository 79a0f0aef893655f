"""Explains the failure of a script that starts its own ranks with `mp.spawn`, on ranks that exist already.

The call is not refused beforehand, because workers that have another purpose, or a port of their own, work.
"""

from __future__ import annotations

import functools
import re
from multiprocessing.context import ForkProcess
from typing import Any

from ezpz_nb.protocol.errors import UsageError

_REMEDY = (
    "or call ezpz_nb.setup_torch() in place of init_process_group, and the worker's function in place of "
    "mp.spawn."
)
UNDER_LAUNCH = (
    "The workers of mp.spawn found their port in use, since this script starts its own ranks and "
    f"`ezpz-nb launch` runs it once for each rank. Run it with plain `python`, {_REMEDY}"
)
_IN_A_CELL = (
    "The workers of mp.spawn could not make their process group, since this code starts its own ranks and "
    f"runs on each rank of the cluster. Run it as a script with `!python` in an ordinary cell, {_REMEDY}"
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
            is_forked = isinstance(context.processes[0], ForkProcess)  # so it has the rank's group already
            if is_port_conflict(error) or (is_forked and "default process group twice" in str(error)):
                raise UsageError(_IN_A_CELL) from None
            raise

    ProcessContext.join = join_and_explain  # type: ignore[method-assign,assignment]
