"""The private parts of a DataLoader's iterator: timing its batches, and leaving it usable after Stop.

In each function, `frames` are those of the main thread, innermost first.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.data import dataloader

from ezpz_nb.compat.abilities import RESET_LOADERS

# The innermost calls of an iterator that waits for a batch and has read none of it.
# The first is for a loader without pinned memory, and the second for one with it.
_WAITING_STACKS = (["select", "wait", "_poll", "poll", "get"], ["wait", "get"])
_SILENT_WORKER_SECONDS = 3.0


def around_batches(hook: Callable[[Callable[[Any], Any], Any], Any]) -> None:
    """Call `hook(method, iterator)` in place of the `__next__` method of every DataLoader's iterator."""
    if not RESET_LOADERS.on:
        return
    kind: Any = dataloader._BaseDataLoaderIter
    original = kind.__next__

    @functools.wraps(original)
    def next_batch(iterator: Any) -> Any:
        return hook(original, iterator)

    kind.__next__ = next_batch


def is_delicate(frames: Sequence[FrameType]) -> bool:
    """Whether an exception here would make an iterator lose its position in the dataset."""
    return not all(_running_iterators(frames).values())


def note_stop(frames: Sequence[FrameType]) -> None:
    """Call this just before Stop is raised in these frames."""
    for iterator, is_waiting in _running_iterators(frames).items():
        iterator._reset = _begin_pass  # an undisturbed iterator may have a stuck worker too
        if not is_waiting:
            iterator._next_data = _refuse


def _running_iterators(frames: Sequence[FrameType]) -> dict[Any, bool]:
    """Return the iterators that are running, and for each whether it only waits for its next batch."""
    calls = [frame.f_code.co_name for frame in frames]
    found: dict[Any, bool] = {}
    for depth, frame in enumerate(frames):
        if frame.f_globals is vars(dataloader) and RESET_LOADERS.on:
            owner = frame.f_locals.get("self")
            if isinstance(owner, dataloader._BaseDataLoaderIter):
                # The iterator's innermost frame decides whether it waits. During a reset, it never does.
                is_waiting = found.get(owner, calls[:depth] in _WAITING_STACKS)
                found[owner] = is_waiting and calls[depth] != "_reset"
    return found


def _refuse() -> NoReturn:
    raise RuntimeError(
        "Stop cut this DataLoader iterator short, so it has lost its place. "
        "Make a new one with iter(loader); the loader itself still works."
    )


def _begin_pass(loader: Any) -> None:
    """Begin the first pass after Stop, for a loader with persistent workers."""
    old = loader._iterator
    if old._next_data is not _refuse and _resume(old, loader):
        return
    # A new iterator draws a seed for its workers. Drawing it from the usual generator would make this rank
    # shuffle differently from the ranks that reuse their iterators.
    generator = loader.generator
    spare = torch.Generator(torch.empty(()).device)
    spare.seed()
    try:
        loader.generator = spare
        loader._iterator = None
        # The shutdown gets a thread, because it waits 5 s for each busy worker.
        threading.Thread(target=old._shutdown_workers, daemon=True).start()
        dataloader.DataLoader.__iter__(loader)
    finally:
        loader.generator = generator
    sys.stderr.write(
        "ezpz_nb: A DataLoader's workers could not go on after Stop. It has new ones, with new seeds and "
        "new copies of the dataset.\n"
    )


def _resume(iterator: Any, loader: Any) -> bool:
    """Begin a pass with the same workers. Return whether they all answered."""
    timeout = iterator._timeout
    iterator._next_data = _refuse  # stays in place unless the reset succeeds
    try:
        iterator._timeout = timeout or _SILENT_WORKER_SECONDS
        type(iterator)._reset(iterator, loader)
    except RuntimeError:
        return False
    finally:
        iterator._timeout = timeout
    del iterator._next_data, iterator._reset
    return True
