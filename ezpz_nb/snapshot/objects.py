"""How a snapshot pickles what belongs to its process or its rank. Other pickles have no use for this."""

from __future__ import annotations

import io
import mmap
from typing import Any

import torch

from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.dist import placement, world
from ezpz_nb.dist.devices import own_device
from ezpz_nb.state import rebuilding


def reduce(value: Any) -> Any:
    """Act as a pickler's `reducer_override`."""
    kind = type(value)
    if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
        raise TypeError("it holds an open file")  # cloudpickle would read it into a string
    if kind is torch.device and value.type not in ("cpu", "meta"):
        return own_device, ()
    if kind.__name__ in ("Stream", "Event") and kind.__module__.startswith("torch"):
        is_default_stream = getattr(value, "stream_id", None) == 0 and value.device.type != "cpu"
        return getattr(torch, value.device.type).current_stream if is_default_stream else kind, ()
    if is_kind(value, "ezpz_nb.backends.base", "Backend"):
        return rebuilding.new, (kind,), vars(value), None, None, fill_backend
    if is_kind(value, "ezpz_nb.history.run", "History"):
        from ezpz_nb.history import resuming

        return resuming.reduce(value)
    if is_kind(value, "numpy", "memmap") and isinstance(value.base, mmap.mmap) and value.mode != "c":
        # The file is opened again, in a mode that does not empty it.
        mode, order = value.mode.replace("w", "r"), "C" if value.flags.c_contiguous else "F"
        return kind, (value.filename, value.dtype, mode, value.offset, value.shape, order)
    return NotImplemented


def fill_backend(backend: Any, attributes: dict[str, Any]) -> None:
    vars(backend).update(attributes)
    backend.rank = placement.current().rank if backend.distributed else 0  # a peer may have saved it
    world.watch_faults(backend)
