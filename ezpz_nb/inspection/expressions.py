"""Evaluates the expression of a magic on one rank, without letting it disturb the others."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import dispatch
from ezpz_nb.dist import randomness
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.watchdog import TooSlow, Watchdog
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.state.tensors import has_memory


class Communicates(Exception):
    """The expression would have entered a process group."""


class Absent(UsageError):
    """The expression has a name, an attribute or a key that does not exist."""


def evaluate(
    expression: str,
    namespace: dict[str, Any],
    watchdog: Watchdog,
    seconds: float,
    *,
    still: bool,
    alone: bool,
) -> Any:
    """With `alone`, raise Communicates ahead of any collective. No gradient is recorded."""
    if expression in namespace:
        return namespace[expression]
    threads = []

    def work() -> Any:
        threads.append(threading.current_thread())
        parameters = frameworks.Parameters(list(namespace.values()))

        def guard(operator: Any, arguments: tuple, options: dict) -> Any:
            if alone and dispatch.signature(operator).is_collective:
                raise Communicates
            tensors = reading.tensors_among([*arguments, *options.values()])
            if any(_is_flat_slice(each, parameters) for each in tensors):
                raise UsageError("A rank has only a flat piece of this parameter: pull the parameter itself.")
            return operator(*arguments, **options)

        with dispatch.watching_aside(guard):
            return eval(expression, namespace)

    def refuse_wrapper(module: Any, _: Any) -> None:
        # Its forward pass would change its state on this rank, which the next step relies on.
        model = frameworks.model_of(module)
        if threading.current_thread() in threads and model and model.is_distributed:
            raise UsageError(
                "This runs a model that is spread over ranks: do that in a cell, and keep the result."
            )

    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(refuse_wrapper), _same_draws(still):
            return watchdog.run(work, seconds)
    except (Communicates, EzpzError):
        raise
    except TooSlow:
        raise UsageError(f"`{expression}` took over {seconds:.0f} s: compute it in a cell.") from None
    except Exception as error:
        if isinstance(error.__cause__, Communicates):  # DTensor adds words of its own
            raise Communicates from None
        kind = Absent if isinstance(error, (NameError, AttributeError, LookupError)) else UsageError
        raise kind(f"`{expression}` raised {type(error).__name__}: {error}") from None


def _is_flat_slice(tensor: torch.Tensor, parameters: frameworks.Parameters) -> bool:
    if isinstance(parameters.behind(tensor), frameworks.FlatParameter) or not has_memory(tensor):
        return True
    adapter = frameworks.tensor_of(tensor)
    return adapter is not None and adapter.is_flat


@contextlib.contextmanager
def _same_draws(still: bool) -> Iterator[None]:
    """Undo the expression's random draws. On a rank that is running, that would repeat the cell's own."""
    state = randomness.get_state() if still else None
    try:
        yield
    finally:
        if state:
            randomness.set_state(state)
