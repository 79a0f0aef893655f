"""Calls back ahead of the collectives that Python code begins in the default group. It is off as a rule."""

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
        """`call` takes the position."""
        self._call = call
        self._originals: dict[str, Any] = {}

    def position(self) -> int:
        """torch counts all along, so the hook need not have been on."""
        group = dist.group.WORLD
        return 0 if group is None or c10d.why_uncounted(group) else c10d.operations_begun(group)

    def switch(self, on: bool) -> None:
        if on and not self._originals:
            own = vars(dist.ProcessGroup)
            self._originals = {name: own[name] for name in _METHODS.split() if name in own}
            for name, method in self._originals.items():
                setattr(dist.ProcessGroup, name, self._wrap(method))
        while not on and self._originals:
            setattr(dist.ProcessGroup, *self._originals.popitem())

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(group: Any, *arguments: Any, **options: Any) -> Any:
            if group is dist.group.WORLD:
                self._call(self.position())
            return c10d.pass_on(method, group, *arguments, **options)

        # Loading the compiler takes seconds, and a side thread must not meet it half loaded.
        return (
            torch.compiler.disable(hooked) if hasattr(sys.modules.get("torch._dynamo"), "disable") else hooked
        )
