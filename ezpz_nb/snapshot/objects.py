"""How a snapshot pickles what belongs to its process or its rank. Other pickles have no use for this."""

from __future__ import annotations

import io
import mmap
import sys
import types
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.dist import accelerator, placement, world
from ezpz_nb.dist.devices import own_device, uses_accelerator
from ezpz_nb.loops import iterators
from ezpz_nb.state import rebuilding


def reduce(value: Any) -> Any:
    """Act as a pickler's `reducer_override`."""
    kind = type(value)
    if value is sys.stdout or value is sys.stderr:
        return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
    if issubclass(kind, dist.ProcessGroup):  # a group that exists does not come here
        raise TypeError("its process group has been destroyed")
    if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
        raise TypeError("it holds an open file")  # cloudpickle would read it into a string
    if kind in weakref.ProxyTypes:  # it would come back as a copy of the object behind it
        return weakref.proxy, (value.__reduce_ex__.__self__,)
    if kind is torch.device and value.type not in ("cpu", "meta"):
        return own_device, ()
    # A sharded model holds its device's module, such as `torch.cuda`.
    if kind is types.ModuleType and uses_accelerator() and value is own_device_module():
        return own_device_module, ()
    if kind.__name__ in ("Stream", "Event") and kind.__module__.startswith("torch"):
        if kind.__module__ == "torch.cpu":
            return kind, ()
        if kind.__name__ == "Event":
            return new_event, ()
        return new_stream, (value.stream_id == 0, getattr(value, "priority", 0))
    if is_kind(value, "ezpz_nb.backends.base", "Backend"):
        return rebuilding.new, (kind,), vars(value), None, None, fill_backend
    if is_kind(value, "ezpz_nb.history.run", "History"):
        from ezpz_nb.history import resuming

        return resuming.reduce(value)
    if is_kind(value, "numpy", "memmap") and isinstance(value.base, mmap.mmap) and value.mode != "c":
        # The file is opened again, in a mode that does not empty it.
        mode, order = value.mode.replace("w", "r"), "C" if value.flags.c_contiguous else "F"
        return kind, (value.filename, value.dtype, mode, value.offset, value.shape, order)
    return iterators.reduce(value)


def own_device_module() -> Any:
    return accelerator.module_of(own_device())


def new_stream(is_default: bool, priority: int) -> Any:
    module = own_device_module()
    return module.current_stream() if is_default else module.Stream(priority=priority)


def new_event() -> Any:
    """torch does not tell whether an event can be timed, so every restored one can."""
    options = {"enable_timing": True} if uses_accelerator() else {}
    return own_device_module().Event(**options)


def fill_backend(backend: Any, attributes: dict[str, Any]) -> None:
    vars(backend).update(attributes)
    backend.rank = placement.current().rank if backend.distributed else 0  # a peer may have saved it
    world.watch_faults(backend)
