"""Shortens a traceback to the user's code and the place of the error."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from types import TracebackType

from ezpz_nb.engine import stacks
from ezpz_nb.system import imports

_SHORT = 3  # so many library frames in a row are still shown whole


def linked(error: BaseException | None) -> list[BaseException]:
    """Return the error with all its causes, contexts and members."""
    found: dict[int, BaseException] = {}
    waiting: list[object] = [error]
    while waiting:
        link = waiting.pop()
        if isinstance(link, BaseException) and id(link) not in found:
            found[id(link)] = link
            members = getattr(link, "exceptions", ())
            waiting += [link.__cause__, link.__context__, *(members if isinstance(members, tuple) else ())]
    return list(found.values())


def entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _is_library(entry: TracebackType) -> bool:
    frame = entry.tb_frame
    return (imports.is_library(frame.f_code.co_filename) or stacks.in_engine(frame)) and not stacks.in_script(
        frame
    )


def _package(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]


@contextlib.contextmanager
def shortened(error: BaseException) -> Iterator[list[str]]:
    """Leave long runs of library frames out for a while. Give the package of each frame that is missed."""
    whole = [(link, link.__traceback__) for link in linked(error)]
    hidden: list[TracebackType] = []
    for link, first in whole:
        kept: list[TracebackType] = []
        for is_library, group in itertools.groupby(entries(first), _is_library):
            run = list(group)
            last = [each for each in run if each.tb_next is None]  # where the error arose
            if is_library:
                run = [each for each in run if each in last or not _is_ours(each)]
            if is_library and len(run) > _SHORT:
                hidden += [each for each in run if each not in last]
                run = last
            kept += run
        short = None
        for each in reversed(kept):
            short = TracebackType(short, each.tb_frame, each.tb_lasti, each.tb_lineno)
        link.__traceback__ = short
    try:
        yield [*map(_package, hidden)]
    finally:
        for link, first in whole:
            link.__traceback__ = first


def _is_ours(entry: TracebackType) -> bool:
    return stacks.in_engine(entry.tb_frame) or _package(entry) == "IPython"
