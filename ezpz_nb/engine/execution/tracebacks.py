"""Shortens a traceback to the user's code and the place of the error."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from types import TracebackType

from ezpz_nb.engine import stacks
from ezpz_nb.system import imports

_MAX_LIBRARY_FRAMES = 3  # a longer run of library frames is hidden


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
    if stacks.in_script(frame):
        return False
    return imports.is_library(frame.f_code.co_filename) or stacks.in_engine(frame)


def _package(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]


@contextlib.contextmanager
def shortened(error: BaseException) -> Iterator[list[str]]:
    """Hide long runs of library frames during the block. Yield the package of each hidden frame."""
    originals = [(link, link.__traceback__) for link in linked(error)]
    hidden: list[TracebackType] = []
    for link, original in originals:
        link.__traceback__, left_out = _shorten(original)
        hidden += left_out
    try:
        yield [_package(entry) for entry in hidden]
    finally:
        for link, original in originals:
            link.__traceback__ = original


def _shorten(original: TracebackType | None) -> tuple[TracebackType | None, list[TracebackType]]:
    """Return a shorter copy of a traceback, and the entries of libraries that it hides."""
    shown: list[TracebackType] = []
    hidden: list[TracebackType] = []
    for is_library, group in itertools.groupby(entries(original), _is_library):
        if not is_library:
            shown += group
            continue
        # The last entry is where the error arose, and is always shown.
        run = [entry for entry in group if entry.tb_next is None or not _is_ours(entry)]
        for entry in run:
            if len(run) <= _MAX_LIBRARY_FRAMES or entry.tb_next is None:
                shown.append(entry)
            else:
                hidden.append(entry)
    short = None
    for entry in reversed(shown):
        short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return short, hidden


def _is_ours(entry: TracebackType) -> bool:
    return stacks.in_engine(entry.tb_frame) or _package(entry) == "IPython"
