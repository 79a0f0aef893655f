"""Records the module and the line that each operator runs in, for use in the backward pass too."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.nn.modules import module as hooks

from ezpz_nb.compat import dispatch
from ezpz_nb.inspection.nan.allowed_lines import AllowedLines
from ezpz_nb.inspection.nan.forward_frames import ForwardFrame, ForwardFrames

_MAX_NODES = 200_000  # of autograd's graph; those of earlier steps are forgotten


class CallSite(NamedTuple):
    modules: tuple[weakref.ref[Any], ...]  # outermost first
    line: Callable[[], str]
    is_allowed: bool  # the user has marked this line, or one that called it
    frame: ForwardFrame | None = None  # if the operator has a backward pass


class CallSites:
    def __init__(
        self, users_frames: Callable[[], list[FrameType]], describe: Callable[[CodeType, int], str]
    ) -> None:
        """`users_frames` lists the running frames of the user's own code, innermost first."""
        self._users_frames, self._describe = users_frames, describe
        self._allowed_lines = AllowedLines()
        self._forward_frames = ForwardFrames()
        self._thread = threading.local()
        self._by_node: OrderedDict[int, CallSite] = OrderedDict()
        self._latest_node = dispatch.latest_node()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            try:
                yield
            finally:
                self._by_node.clear()
                self._forward_frames = ForwardFrames()

    def here(self, with_frame: bool = False) -> CallSite:
        modules, frames = getattr(self._thread, "modules", ()), self._users_frames()
        if not frames:
            return CallSite(modules, lambda: "", is_allowed=False)
        line = functools.partial(self._describe, frames[0].f_code, frames[0].f_lineno)
        frame = self._forward_frames.copy(frames[0]) if with_frame else None
        return CallSite(modules, line, self._allowed_lines.cover(frames), frame)

    def note_operator(self) -> None:
        """If autograd has just made a node for the current operator, record its call site."""
        if threading.current_thread() is not threading.main_thread():  # each thread numbers its own nodes
            return
        node = dispatch.latest_node()
        if node != self._latest_node:
            self._by_node[node] = self.here(with_frame=True)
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
