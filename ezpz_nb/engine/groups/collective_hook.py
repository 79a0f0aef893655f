"""Calls a function before each collective that Python code begins in the default group.

The hook is installed only while the kernel wants to pause a cell at a collective.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d

_METHODS = "allreduce broadcast barrier allgather reduce gather scatter reduce_scatter alltoall alltoall_base"


class CollectiveHook:
    def __init__(self, call: Callable[[int], None]) -> None:
        """`call` is given the number of collectives that the default group has begun."""
        self._call = call
        self._originals: dict[str, Any] = {}

    def position(self) -> int:
        """Return the number of collectives begun. torch counts them, even while the hook is off."""
        group = dist.group.WORLD
        if group is None or c10d.why_uncounted(group):
            return 0
        return c10d.operations_begun(group)

    def switch(self, on: bool) -> None:
        if not on:
            while self._originals:
                name, method = self._originals.popitem()
                setattr(dist.ProcessGroup, name, method)
        elif not self._originals:
            methods = vars(dist.ProcessGroup)
            self._originals = {name: methods[name] for name in _METHODS.split() if name in methods}
            for name, method in self._originals.items():
                setattr(dist.ProcessGroup, name, self._wrap(method))

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(group: Any, *arguments: Any, **options: Any) -> Any:
            if group is dist.group.WORLD:
                self._call(self.position())
            return c10d.pass_on(method, group, *arguments, **options)

        # Hide the hook from the compiler only if that is fully loaded. Loading it takes seconds, and this
        # runs on a side thread, perhaps while the main thread is importing it.
        if hasattr(sys.modules.get("torch._dynamo"), "disable"):
            return torch.compiler.disable(hooked)
        return hooked
