"""Records the module and the line that each operator runs in, for use in the backward pass too."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.nn.modules import module as hooks

from ezpz_nb.compat import dispatch

_MAX_NODES = 200_000  # of autograd's graph; those of earlier steps are forgotten


class CallSite(NamedTuple):
    modules: tuple[weakref.ref[Any], ...]  # outermost first
    line: Callable[[], str]


class CallSites:
    def __init__(self, find_line: Callable[[], Callable[[], str]]) -> None:
        """`find_line` quickly notes the user's current line, and returns a function that describes it."""
        self._find_line = find_line
        self._thread = threading.local()
        self._by_node: OrderedDict[int, CallSite] = OrderedDict()
        self._latest_node = dispatch.latest_node()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def here(self) -> CallSite:
        return CallSite(getattr(self._thread, "modules", ()), self._find_line())

    def note_operator(self) -> None:
        """If autograd has just made a node for the current operator, record its call site."""
        if threading.current_thread() is not threading.main_thread():  # each thread numbers its own nodes
            return
        node = dispatch.latest_node()
        if node != self._latest_node:
            self._by_node[node] = self.here()
            self._latest_node = node
            if len(self._by_node) > _MAX_NODES:
                self._by_node.popitem(last=False)

    def of_node(self, node: int) -> CallSite | None:
        return self._by_node.get(node)

    def _enter(self, module: Any, _: Any) -> None:
        self._thread.modules = (*getattr(self._thread, "modules", ()), weakref.ref(module))

    def _leave(self, module: Any, *_: Any) -> None:
        modules = getattr(self._thread, "modules", ())
        for depth in reversed(range(len(modules))):
            if modules[depth]() is module:
                self._thread.modules = modules[:depth]
                return
