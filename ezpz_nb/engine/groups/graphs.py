"""Counts the collectives that a captured graph, such as a CUDA graph, repeats.

torch counts a collective when it is captured, and not when it is replayed. Recovery would then see neither
that a rank has gone ahead of a failed peer, nor that an update has collectives to wait for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import accelerator
from ezpz_nb.frameworks.hooking import Hook, wrap_method
from ezpz_nb.protocol.errors import EzpzError


class _Captured(NamedTuple):
    counts: Counter[str]  # of the operations in the graph, by channel
    repairs: int  # how many the groups had had


class Graphs:
    def __init__(self, device: torch.device, read_counts: Callable[[], dict[str, int]]) -> None:
        self.replayed = Counter[str]()  # by channel, since the latest repair
        self._read_counts = read_counts
        self._repairs = 0
        self._before_capture = Counter[str]()
        self._captured: WeakKeyDictionary[Any, _Captured] = WeakKeyDictionary()
        if accelerator.is_accelerator(device.type) and (graph_class := accelerator.graph_class(device)):
            wrap_method(graph_class, "capture_begin", self._begin_capture)
            wrap_method(graph_class, "capture_end", self._end_capture)
            wrap_method(graph_class, "replay", self._replay)

    def note_repair(self) -> None:
        """On an accelerator, a repair replaces the communicators of all groups."""
        self._repairs += 1
        self.replayed = Counter()

    def _begin_capture(self, method: Hook, graph: Any, /, *arguments: Any, **options: Any) -> Any:
        self._before_capture = Counter(self._read_counts())
        return pass_on(method, graph, *arguments, **options)

    def _end_capture(self, method: Hook, graph: Any, /, *arguments: Any, **options: Any) -> Any:
        self._captured[graph] = _Captured(Counter(self._read_counts()) - self._before_capture, self._repairs)
        return pass_on(method, graph, *arguments, **options)

    def _replay(self, method: Hook, graph: Any, /, *arguments: Any, **options: Any) -> Any:
        captured = self._captured.get(graph)
        if captured and captured.counts:
            if captured.repairs != self._repairs:
                raise EzpzError(
                    "This graph has collectives, and their communicators have been replaced after a fault: "
                    "capture it again. For a compiled model, call torch.compiler.reset()."
                )
            self.replayed = self.replayed + captured.counts  # a new object, since other threads read it
        return pass_on(method, graph, *arguments, **options)
