"""Seeing each operator that a thread runs, and the place of an operator in the backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ezpz_nb.compat.abilities import WATCH_OPERATORS

Handler = Callable[[Any, tuple, dict], Any]  # takes an operator and its arguments, and must call it
# These come apart into operators on local tensors and collectives, and the handler sees those.
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")
_GROUPS = {"process_group", "group_name", "ranks"}  # arguments


class Signature(NamedTuple):
    name: str
    arguments: list[str]
    written: list[str]  # the arguments that it changes
    is_view: bool
    is_collective: bool


def _dispatch(mode: Any, operator: Any, kinds: Any, arguments: tuple = (), options: Any = None) -> Any:
    if kinds and any(kind.__name__ in _DISTRIBUTED for kind in kinds):
        return NotImplemented
    return mode.handler(operator, arguments, options or {})


def _mode(handler: Handler, dispatch: Callable[..., Any]) -> Any:
    WATCH_OPERATORS.require()
    kind: Any = type("Watch", (torch.utils._python_dispatch.TorchDispatchMode,), {})
    # Set afterwards, or torch wraps it in a call that loads the compiler, which takes seconds.
    kind.__torch_dispatch__, kind.supports_higher_order_operators = dispatch, True
    mode = kind()
    mode.handler = handler
    return mode


def watching(handler: Handler) -> contextlib.AbstractContextManager[Any]:
    """For the main thread and its backward passes. Compiled code runs eagerly meanwhile."""
    with contextlib.ExitStack() as stack:
        mode = _mode(handler, torch.compiler.disable(_dispatch))
        if hasattr(torch.compiler, "set_stance"):  # or it would give up on those frames for good
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mode)
        return stack.pop_all()


@contextlib.contextmanager
def watching_aside(handler: Handler) -> Iterator[None]:
    """For a side thread. Entering a mode as usual would also set flags for the whole process."""
    mode, modes = _mode(handler, _dispatch), torch.utils._python_dispatch
    modes._push_mode(mode)
    try:
        yield
    finally:
        modes._pop_mode()


@functools.cache
def signature(operator: Any) -> Signature:
    if (schema := getattr(operator, "_schema", None)) is None:  # such as flex_attention
        return Signature(operator.name(), [], [], is_view=False, is_collective=False)
    name, arguments = schema.name.partition("::")[2], [each.name for each in schema.arguments]
    aliased = [each for each in schema.arguments if each.alias_info]
    written = [each.name for each in aliased if each.alias_info.is_write]
    is_collective = not _GROUPS.isdisjoint(arguments)
    return Signature(name, arguments, written, bool(aliased) and not written, is_collective)


def latest_node() -> int:
    """The number of the latest node that this thread has added to autograd's graph."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> tuple[int, str] | None:
    """The number and name of the node that this thread's backward pass is in, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def is_source(arguments: dict[str, Any]) -> bool:
    """Whether this rank sends in a broadcast with these arguments. False if this torch cannot tell."""
    unbox = getattr(torch.distributed.ProcessGroup, "unbox", None)
    return bool(
        unbox
        and "root_rank" in arguments
        and unbox(arguments["process_group"]).rank() == arguments["root_rank"]
    )
