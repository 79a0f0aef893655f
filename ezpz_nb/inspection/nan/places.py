"""Knows the module and the line of an operator, in the backward pass too."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.nn.modules import module as hooks

from ezpz_nb.compat import dispatch

_MOST_NODES = 200_000  # of autograd's graph; those of earlier steps are forgotten


class Place(NamedTuple):
    modules: tuple[weakref.ref[Any], ...]  # outermost first
    line: Callable[[], str]


class Places:
    def __init__(self, find_line: Callable[[], Callable[[], str]]) -> None:
        """`find_line` notes the user's present line quickly, and returns what describes it."""
        self._find_line = find_line
        self._own = threading.local()
        self._of_nodes: OrderedDict[int, Place] = OrderedDict()
        self._latest = dispatch.latest_node()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def here(self) -> Place:
        return Place(getattr(self._own, "modules", ()), self._find_line())

    def note_operator(self) -> None:
        """autograd has just made its node, if it has one. Each thread has numbers of its own."""
        if (
            threading.current_thread() is threading.main_thread()
            and (node := dispatch.latest_node()) != self._latest
        ):
            self._latest, self._of_nodes[node] = node, self.here()
            if len(self._of_nodes) > _MOST_NODES:
                self._of_nodes.popitem(last=False)

    def of_node(self, node: int) -> Place | None:
        return self._of_nodes.get(node)

    def _enter(self, module: Any, _: Any) -> None:
        self._own.modules = (*getattr(self._own, "modules", ()), weakref.ref(module))

    def _leave(self, module: Any, *_: Any) -> None:
        modules = getattr(self._own, "modules", ())
        depth = next((index for index in reversed(range(len(modules))) if modules[index]() is module), None)
        self._own.modules = modules[:depth]
