"""Intercepts each operator that a thread runs, and finds its node in autograd's graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ezpz_nb.compat.abilities import WATCH_OPERATORS

Handler = Callable[[Any, tuple, dict], Any]  # takes an operator and its arguments, and must call it
# Operators on these classes expand to collectives and operators on local tensors. The handler sees those.
_DISTRIBUTED_TENSORS = ("DTensor", "AsyncCollectiveTensor")
_GROUP_ARGUMENTS = {"process_group", "group_name", "ranks"}  # an operator with one of these is a collective


class Signature(NamedTuple):
    name: str
    arguments: list[str]
    written: list[str]  # the arguments that it changes
    is_view: bool
    is_collective: bool


def _dispatch(mode: Any, operator: Any, kinds: Any, arguments: tuple = (), options: Any = None) -> Any:
    if kinds and any(kind.__name__ in _DISTRIBUTED_TENSORS for kind in kinds):
        return NotImplemented
    return mode.handler(operator, arguments, options or {})


def _mode(handler: Handler, dispatch: Callable[..., Any], keeps_compiled: bool = False) -> Any:
    WATCH_OPERATORS.require()
    kind: Any = type("Watch", (torch.utils._python_dispatch.TorchDispatchMode,), {})
    # torch wraps a `__torch_dispatch__` in the class body in a call that takes seconds to load the compiler.
    kind.__torch_dispatch__ = dispatch
    kind.supports_higher_order_operators = True
    if keeps_compiled:
        kind.ignore_compile_internals = classmethod(lambda _: True)
    mode = kind()
    mode.handler = handler
    return mode


def can_keep_compiled() -> bool:
    return hasattr(torch.utils._python_dispatch.TorchDispatchMode, "ignore_compile_internals")


def watching(handler: Handler, keeps_compiled: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Pass the operators of the main thread and its backward passes to `handler`.

    Compiled code runs eagerly meanwhile. With `keeps_compiled` it stays compiled if this torch allows that,
    and the handler does not see its fused kernels.
    """
    WATCH_OPERATORS.require()
    keeps_compiled = keeps_compiled and can_keep_compiled()
    with contextlib.ExitStack() as stack:
        mode = _mode(handler, torch.compiler.disable(_dispatch), keeps_compiled)
        # Otherwise the compiler would mark the frames that it meets here as never to be compiled.
        if hasattr(torch.compiler, "set_stance") and not keeps_compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mode)
        return stack.pop_all()


@contextlib.contextmanager
def watching_aside(handler: Handler) -> Iterator[None]:
    """Like `watching`, for a side thread. `with mode:` would also set flags for the whole process."""
    mode = _mode(handler, _dispatch)
    modes = torch.utils._python_dispatch
    modes._push_mode(mode)
    try:
        yield
    finally:
        modes._pop_mode()


@functools.cache
def signature(operator: Any) -> Signature:
    if (schema := getattr(operator, "_schema", None)) is None:  # such as flex_attention
        return Signature(operator.name(), [], [], is_view=False, is_collective=False)
    arguments = [each.name for each in schema.arguments]
    aliased = [each for each in schema.arguments if each.alias_info]
    written = [each.name for each in aliased if each.alias_info.is_write]
    return Signature(
        name=schema.name.partition("::")[2],
        arguments=arguments,
        written=written,
        is_view=bool(aliased) and not written,
        is_collective=not _GROUP_ARGUMENTS.isdisjoint(arguments),
    )


def latest_node() -> int:
    """The number of the latest node that this thread has added to autograd's graph."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> tuple[int, str] | None:
    """The number and name of the node that this thread's backward pass is in, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def running_leaf() -> torch.Tensor | None:
    """The tensor whose gradient this thread's backward pass is accumulating, if any."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def running_backward() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return int(torch._C._current_graph_task_id())


def is_source(arguments: dict[str, Any]) -> bool:
    """Whether this rank sends in a broadcast with these arguments. False if this torch cannot tell."""
    unbox = getattr(torch.distributed.ProcessGroup, "unbox", None)
    if unbox is None or "root_rank" not in arguments:
        return False
    return bool(unbox(arguments["process_group"]).rank() == arguments["root_rank"])
