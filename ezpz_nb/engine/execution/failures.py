"""Turns what a cell raised into a Failure."""

from __future__ import annotations

import bdb
import re
import traceback
from collections.abc import Iterator
from types import TracebackType

from ezpz_nb.compat import c10d, dispatch
from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution import tracebacks
from ezpz_nb.engine.execution.shell import ZMQRankShell, is_stop
from ezpz_nb.engine.groups import agreement, device_queue, gate, tracking
from ezpz_nb.engine.groups.gate import GroupAbandoned
from ezpz_nb.frameworks import hooking
from ezpz_nb.loops.frames import is_compiled_call
from ezpz_nb.protocol.events import Failure
from ezpz_nb.recovery import gradients, hooks, registry, updates

_BROKEN_CONNECTION = re.compile(
    r"gloo[\\/]transport|Connection (closed|reset) by peer|caused pair closure|Timed out waiting \d+ms"
    r"|communicator was aborted|[NX]CCL (operation timed out|(Async )?[Ee]rror)"
)
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out.of.\w*.?memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)
_HOOK_FILES = {
    module.__file__
    for module in (
        c10d,
        agreement,
        device_queue,
        gate,
        tracking,
        gradients,
        hooking,
        hooks,
        registry,
        updates,
    )
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def is_out_of_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__}: {message_of(error)}"
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(text))


def kind_of(error: BaseException) -> str:
    if is_stop(error):
        return "interrupt"
    for link in _chain(error):
        if isinstance(link, GroupAbandoned) or _BROKEN_CONNECTION.search(message_of(link)):
            return "communication"
    return "error"


def hook_hint(error: BaseException) -> str:
    """The line to add to an error that arose in one of our hooks, and not in what the hook passed on."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [code for code in codes if code.co_filename in _HOOK_FILES]
    if not ours or ours[-1] is c10d.pass_on.__code__:
        return ""
    return (
        f"\nThis error arose in a hook that ezpz_nb puts into torch ({ours[-1].co_name}). "
        "%ezpz_cluster restart --no-recovery --keep-variables leaves torch as it is."
    )


def hide_tracking(error: BaseException) -> None:
    """Take out of a traceback the frames that a profile of memory puts around each operator."""
    from ezpz_nb.profile.tensors import tracker

    for link in tracebacks.linked(error):
        shown: list[TracebackType] = []
        follows_tracker = False
        for entry in tracebacks.entries(link.__traceback__):
            file = entry.tb_frame.f_code.co_filename
            if file == dispatch.__file__ and shown and is_compiled_call(shown[-1].tb_frame):
                shown.pop()  # the wrapper that keeps the compiler out of the dispatch mode
            is_operator = follows_tracker and entry.tb_frame.f_code.co_name == "__call__"
            follows_tracker = file == tracker.__file__
            if not (is_operator or follows_tracker or file == dispatch.__file__) or not shown:
                shown.append(entry)
        for entry, following in zip(shown, [*shown[1:], None]):
            entry.tb_next = following


def describe_failure(error: BaseException, shell: ZMQRankShell, addition: str = "") -> Failure:
    """`addition` follows the traceback."""
    kind, name, message = kind_of(error), type(error).__name__, message_of(error)
    where = stacks.cell_line(stacks.users_part(traceback.walk_tb(error.__traceback__)))
    if isinstance(error, bdb.BdbQuit):
        return Failure(kind, name, "the debugger was quit", where)
    if kind != "error":
        return Failure(kind, name, message, where)
    missing = re.match(r"name '(\w+)' is not defined", message) if isinstance(error, NameError) else None
    report = shell.format_error(error) + hook_hint(error) + addition
    return Failure(kind, name, message, where, report, missing[1] if missing else None)
