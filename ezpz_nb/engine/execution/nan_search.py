"""Turns `--find-nan` on for one cell."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

import ezpz_nb
from ezpz_nb.compat import dispatch
from ezpz_nb.dist import get_placement
from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution import tracebacks
from ezpz_nb.inspection import nan
from ezpz_nb.inspection.nan.call_sites import CallSites
from ezpz_nb.inspection.nan.finder import Finder
from ezpz_nb.inspection.nan.findings import Wording
from ezpz_nb.inspection.nan.updating import Rollback
from ezpz_nb.recovery.updates import Guard, status
from ezpz_nb.system import imports

_SEARCH_FOLDERS = tuple(nan.__path__)
_INTERNAL_FOLDERS = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, ezpz_nb))


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return not file.startswith(_INTERNAL_FOLDERS) and not imports.is_library(file)


def _find_line() -> Callable[[], str]:
    """Return a function that describes the user's current line. It holds no frame, and so no tensors."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return lambda: ""
    return functools.partial(stacks.describe_code, frame.f_code, frame.f_lineno)


def search(
    execute: Callable[[], BaseException | None], namespace: dict[str, Any], is_held: Callable[[], bool]
) -> BaseException | None:
    """Run `execute` under the search, and return the cell's error."""

    def is_in_ezpz() -> bool:
        """Whether ezpz_nb itself is running operators, whose values need not be finite.

        It moves variables while the cell is paused, and reads training state just before an update begins.
        """
        return is_held() or bool(status.open and not status.open[0].mid_update)

    call_sites = CallSites(_find_line)
    finder = Finder(call_sites, lambda finding: Wording(namespace).describe(finding), is_in_ezpz)
    with call_sites.following(), dispatch.watching(finder.run):
        status.guard = Rollback(finder, status.permit, get_placement().local_world_size)
        try:
            error = execute()
        finally:
            status.guard = Guard()
    error = error or finder.error  # the cell may have caught the finder's error
    if error is not None:
        _trim(error)
    return error


def _trim(error: BaseException) -> None:
    """Leave torch out of the traceback of an operator's error. The debugger then opens at its caller."""
    entries = list(tracebacks.entries(error.__traceback__))
    if not any(each.tb_frame.f_code.co_filename.startswith(_SEARCH_FOLDERS) for each in entries):
        return
    shown = [each for each in entries if not each.tb_frame.f_code.co_filename.startswith(_INTERNAL_FOLDERS)]
    for entry, following in zip(shown, [*shown[1:], None]):
        entry.tb_next = following
