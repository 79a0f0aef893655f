"""Says what was in memory when a cell ran out of it."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import psutil
import torch

from ezpz_nb import dist
from ezpz_nb.dist.devices import own_device
from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution import failures
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.tracebacks import linked
from ezpz_nb.inspection.function_locals import Locals
from ezpz_nb.loops.frames import variables_of
from ezpz_nb.state.walking import is_ipythons
from ezpz_nb.system import imports

if TYPE_CHECKING:
    from ezpz_nb.profile.tensors.holders import Variable

_ON_THE_HOST = re.compile(r"DefaultCPUAllocator|(can't|cannot) allocate memory|bad_alloc", re.IGNORECASE)
# Memory that several variables hold counts for the first of these.
_OF_THE_USER, _OF_LIBRARIES, _OF_EARLIER_CELLS, _OF_IPYTHON = range(4)


def explain(error: BaseException, shell: ZMQRankShell, kept_locals: Callable[[], list[Locals]]) -> str:
    """Return lines to add to the error's report, or "" if it has another cause.

    `kept_locals` gives those of earlier cells, which are kept for the debugger and for %ezpz_resume.
    """
    causes = [link for link in linked(error) if failures.is_out_of_memory(link)]
    if not causes:
        return ""
    try:
        return "\n" + _describe(error, _device_of(causes[0]), shell, kept_locals())
    except Exception as trouble:  # the host may have too little memory left even for this
        return f"\nWhat is in memory could not be counted: {type(trouble).__name__}."


def _device_of(error: BaseException) -> torch.device:
    if isinstance(error, MemoryError) or _ON_THE_HOST.search(failures.message_of(error)):
        return torch.device("cpu")
    return own_device()


def _describe(error: BaseException, device: torch.device, shell: ZMQRankShell, earlier: list[Locals]) -> str:
    from ezpz_nb.profile.tensors.holders import Holdings
    from ezpz_nb.views.memory import out_of_memory_text

    variables = list(_variables(error, shell.user_ns, earlier))
    holdings = Holdings(device, variables, skip=[shell, shell.user_ns])
    resident = psutil.Process().memory_info().rss if device.type == "cpu" else None
    return out_of_memory_text(dist.get_rank(), str(device), holdings.sizes, holdings.holders, resident)


def _variables(error: BaseException, namespace: dict[str, Any], earlier: list[Locals]) -> Iterator[Variable]:
    from ezpz_nb.profile.tensors.holders import Variable

    for name, value in list(namespace.items()):
        is_output = is_ipythons(name) or name == "Out"
        yield Variable(str(name), value, _OF_IPYTHON if is_output else _OF_THE_USER)
    frames = [frame for link in linked(error) for frame, _ in traceback.walk_tb(link.__traceback__)]
    for frame in reversed(frames):
        code = frame.f_code
        if stacks.in_engine(frame):
            continue
        if imports.is_library(code.co_filename):
            for name, value in variables_of(frame).items():
                if name not in ("args", "kwargs"):  # the function that was called has better names
                    yield Variable(f"{name} in {_function(frame)}", value, _OF_LIBRARIES)
            continue
        for name, value in variables_of(frame).items():
            yield Variable(f"{name} in {code.co_name}()", value, _OF_THE_USER)
        if not stacks.in_script(frame):
            module = frame.f_globals.get("__name__")
            for name, value in list(frame.f_globals.items()):
                yield Variable(f"{module}.{name}", value, _OF_LIBRARIES)
    for by_function in earlier:
        for function, own in by_function.items():
            for name, value in own.items():
                yield Variable(f"{name} in {function}(), of an earlier cell", value, _OF_EARLIER_CELLS)


def _function(frame: Any) -> str:
    """A library has many functions named `forward`, so a method gets the name of its class."""
    own = variables_of(frame)
    prefix = f"{type(own['self']).__name__}." if "self" in own else ""
    return f"{prefix}{frame.f_code.co_name}()"
