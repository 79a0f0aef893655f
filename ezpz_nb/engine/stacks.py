"""Where the main thread is, read from its frames."""

from __future__ import annotations

import gc
import linecache
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from ezpz_nb import compat, frameworks, inspection, loops, recovery, state
from ezpz_nb.compat.spellings import BACKWARD_FRAME
from ezpz_nb.loops.frames import is_function, is_users, variables_of

_CELL_FILE = re.compile(r"<ipython-input-(\d+)-")
_ENGINE = (
    os.path.dirname(__file__),
    *(package.__path__[0] for package in (compat, frameworks, inspection, loops, recovery, state)),
)
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_DISTRIBUTED = re.compile(r"[\\/]torch[\\/](distributed|nn[\\/]parallel)[\\/]")
_DISPATCHER = re.compile(r"[\\/]torch[\\/](_ops\.py|_library[\\/]|_compile\.py|_dynamo[\\/])")
_MPI_CALL = re.compile(
    r"(?i)\bcomm\w*\.(\w*(?:recv|send|bcast|reduce|gather|scatter|barrier|alltoall|probe)\w*)\("
)
_walking = threading.Lock()

Frames = list[tuple[FrameType, int]]  # outermost first, each with its line


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_cell(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<ipython-input-")


def in_script(frame: FrameType) -> bool:
    """Whether it is in a cell, or in a file that `%run` runs."""
    names = frame.f_globals  # IPython removes a script's name when it ends
    is_main = "__file__" in names and names.get("__name__", "__main__") == "__main__"
    return in_cell(frame) or (is_main and not in_engine(frame))


def in_engine(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_ENGINE)


def users_part(frames: Iterable[tuple[FrameType, int]]) -> Frames:
    """Drop the frames that run the cell, and those that the engine slips between."""
    kept: Frames = []
    for frame, line in frames:
        if (kept or in_cell(frame)) and not in_engine(frame):
            kept.append((frame, line or frame.f_code.co_firstlineno))
    return kept


def main_frames() -> Frames:
    # Before Python 3.12, making a frame's object can start a collection, and a finalizer can then let the
    # main thread run on and free that frame. The process crashes.
    with _walking:
        collecting = gc.isenabled()
        gc.disable()
        try:
            top = sys._current_frames().get(threading.main_thread().ident or 0)
            frames = [(frame, frame.f_lineno) for frame in outwards(top)]
        finally:
            if collecting:
                gc.enable()
    return users_part(reversed(frames))


def locals_by_function(frames: Frames, skip_libraries: bool = False) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for frame, _ in frames:
        if (
            is_function(frame)
            and frame.f_code.co_name.isidentifier()
            and (is_users(frame) or not skip_libraries)
        ):
            for name, value in variables_of(frame).items():
                found.setdefault(frame.f_code.co_name, {}).setdefault(name, value)
    return found


def _source(code: CodeType, line: int) -> str:
    return linecache.getline(code.co_filename, line).strip()[:120]


def describe(frame: FrameType, line: int) -> str:
    return describe_code(frame.f_code, line)


def describe_code(code: CodeType, line: int) -> str:
    name, file = code.co_name, code.co_filename
    cell = _CELL_FILE.match(file)
    place = f"In[{cell[1]}]" if cell else os.path.join(*file.split(os.sep)[-2:])
    function = "" if name == "<module>" else f", in {name}"
    return f"{place} line {line}{function}: {_source(code, line)}"


def cell_line(frames: Frames) -> str:
    """Describe the innermost line that the user wrote in a cell or a script."""
    return next((describe(*entry) for entry in reversed(frames) if in_script(entry[0])), "")


def communication_call(frames: Frames) -> str:
    """Name the call in which these frames may be waiting for other ranks, if any."""
    if not frames:
        return ""
    for frame, _ in frames:
        if frame.f_code.co_filename.endswith(_C10D):
            return frame.f_code.co_name
    # An operator, such as the wait for a DTensor's collective, is called through a few frames of torch's.
    callers = (entry for entry in reversed(frames) if not _DISPATCHER.search(entry[0].f_code.co_filename))
    caller, line = next(callers)
    if "wait_tensor" in _source(caller.f_code, line):
        names = (frame.f_code.co_name for frame, _ in frames if _DISTRIBUTED.search(frame.f_code.co_filename))
        return next((name for name in names if name[0] != "_" and name != "forward"), "wait_tensor")
    frame, line = frames[-1]
    if frame.f_code.co_name in (BACKWARD_FRAME, "backward"):
        return "backward"
    if mpi := _MPI_CALL.search(_source(frame.f_code, line)):
        return f"MPI {mpi[1]}"
    if _DISTRIBUTED.search(frame.f_code.co_filename):
        return frame.f_code.co_name
    return "wait" if ".wait()" in _source(frame.f_code, line) else ""
