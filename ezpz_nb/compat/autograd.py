"""The private parts of autograd and of the dispatcher that tracking a loop needs."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ezpz_nb.compat.abilities import TRACK_LOOPS

# torch.compile knows this very function, and takes its result for a constant. It is public from torch 2.3.
is_compiling: Any = getattr(getattr(torch, "_utils", None), "is_compiling", bool)


def nodes_made() -> int:
    """A number that grows when this thread adds to an autograd graph."""
    return int(torch.autograd._get_sequence_nr()) if TRACK_LOOPS.on else 0


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Hide the operators of the block from dispatch modes, such as the search for a NaN."""
    return torch._C._DisableTorchDispatch() if TRACK_LOOPS.on else contextlib.nullcontext()  # type: ignore[attr-defined]
