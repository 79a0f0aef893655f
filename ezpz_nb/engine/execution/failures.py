"""Turns what a cell raised into a Failure."""

from __future__ import annotations

import bdb
import re
import traceback
from collections.abc import Iterator

from ezpz_nb.compat import c10d
from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution.shell import ZMQRankShell, is_stop
from ezpz_nb.engine.groups import agreement, device_queue, gate, tracking
from ezpz_nb.engine.groups.gate import GroupAbandoned
from ezpz_nb.frameworks import hooking
from ezpz_nb.protocol.events import Failure
from ezpz_nb.recovery import gradients, hooks, registry, updates

_BROKEN_CONNECTION = re.compile(
    r"gloo[\\/]transport|Connection (closed|reset) by peer|caused pair closure|Timed out waiting \d+ms"
    r"|communicator was aborted|[NX]CCL (operation timed out|(Async )?[Ee]rror)"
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


def describe_failure(error: BaseException, shell: ZMQRankShell) -> Failure:
    kind, name, message = kind_of(error), type(error).__name__, message_of(error)
    where = stacks.cell_line(stacks.users_part(traceback.walk_tb(error.__traceback__)))
    if isinstance(error, bdb.BdbQuit):
        return Failure(kind, name, "the debugger was quit", where)
    if kind != "error":
        return Failure(kind, name, message, where)
    missing = re.match(r"name '(\w+)' is not defined", message) if isinstance(error, NameError) else None
    report = shell.format_error(error) + hook_hint(error)
    return Failure(kind, name, message, where, report, missing[1] if missing else None)
