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
from ezpz_nb.inspection.nan.findings import NotFiniteError, Wording
from ezpz_nb.inspection.nan.updating import Rollback
from ezpz_nb.recovery.updates import Guard, status
from ezpz_nb.system import imports

_SEARCH_FOLDERS = tuple(nan.__path__)
_INTERNAL_FOLDERS = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, ezpz_nb))


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return not file.startswith(_INTERNAL_FOLDERS) and not imports.is_library(file)


def _users_frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def search(
    execute: Callable[[], BaseException | None], namespace: dict[str, Any], is_held: Callable[[], bool]
) -> BaseException | None:
    """Run `execute` under the search, and return the cell's error."""

    def is_in_ezpz() -> bool:
        """Whether ezpz_nb itself is running operators, whose values need not be finite.

        It moves variables while the cell is paused, and reads training state just before an update begins.
        """
        return is_held() or bool(status.open and not status.open[0].mid_update)

    call_sites = CallSites(_users_frames, stacks.describe_code)
    finder = Finder(call_sites, lambda finding: Wording(namespace).describe(finding), is_in_ezpz)
    with call_sites.following(), dispatch.watching(finder.run):
        status.guard = Rollback(finder, status.permit, get_placement().local_world_size)
        try:
            error = execute()
        finally:
            status.guard = Guard()
    if finder.error is not None and error is not None and _is_from_torchscript(error):
        error = finder.error.with_traceback(error.__traceback__)
    error = error or finder.error  # the cell may have caught the finder's error
    if error is not None:
        _trim(error)
    return error


def _is_from_torchscript(error: BaseException) -> bool:
    """Its interpreter replaces an operator's error with one of its own."""
    return type(error) is RuntimeError and "TorchScript interpreter" in str(error)


def _trim(error: BaseException) -> None:
    """Leave torch out of the traceback of an operator's error. The debugger then opens at its caller."""
    entries = list(tracebacks.entries(error.__traceback__))
    is_from_search = any(each.tb_frame.f_code.co_filename.startswith(_SEARCH_FOLDERS) for each in entries)
    if not is_from_search and not isinstance(error, NotFiniteError):
        return
    shown = [each for each in entries if not each.tb_frame.f_code.co_filename.startswith(_INTERNAL_FOLDERS)]
    for entry, following in zip(shown, [*shown[1:], None]):
        entry.tb_next = following
