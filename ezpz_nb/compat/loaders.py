"""Keeps DataLoaders usable after Stop. It changes the iterators that Stop lands in, and no class.

`frames` are those of the main thread, innermost first.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.data import dataloader

from ezpz_nb.compat.abilities import RESET_LOADERS

# The calls in which an iterator waits for a batch and has read none of it: without pinned memory, and with.
_WAITS = (["select", "wait", "_poll", "poll", "get"], ["wait", "get"])
_SILENT_WORKER_SECONDS = 3.0


def is_delicate(frames: Sequence[FrameType]) -> bool:
    """Whether an exception here would cost an iterator its place."""
    return not all(_places(frames).values())


def note_stop(frames: Sequence[FrameType]) -> None:
    """Call this just before Stop is raised in these frames."""
    for iterator, keeps_place in _places(frames).items():
        iterator._reset = _begin_pass  # even a sound iterator may have a worker that is stuck
        if not keeps_place:
            iterator._next_data = _refuse


def _places(frames: Sequence[FrameType]) -> dict[Any, bool]:
    """Return the iterators that are running, and for each whether it only waits for its next batch."""
    calls = [frame.f_code.co_name for frame in frames]
    found: dict[Any, bool] = {}
    for depth, frame in enumerate(frames):
        if frame.f_globals is vars(dataloader) and RESET_LOADERS.on:
            owner = frame.f_locals.get("self")
            if isinstance(owner, dataloader._BaseDataLoaderIter):
                found[owner] = found.get(owner, calls[:depth] in _WAITS) and calls[depth] != "_reset"
    return found


def _refuse() -> NoReturn:
    raise RuntimeError(
        "Stop cut this DataLoader iterator short, so it has lost its place. "
        "Make a new one with iter(loader); the loader itself still works."
    )


def _begin_pass(loader: Any) -> None:
    """What a loader with persistent workers does for its first pass after Stop."""
    old = loader._iterator
    if old._next_data is not _refuse and _resume(old, loader):
        return
    # A new iterator draws a seed for its workers. From the usual generator, that would make this rank
    # shuffle differently from the ranks that keep theirs.
    generator, spare = loader.generator, torch.Generator(torch.empty(()).device)
    spare.seed()
    try:
        loader.generator, loader._iterator = spare, None
        threading.Thread(target=old._shutdown_workers, daemon=True).start()  # it waits 5 s for a busy one
        dataloader.DataLoader.__iter__(loader)
    finally:
        loader.generator = generator
    sys.stderr.write(
        "ezpz_nb: A DataLoader's workers could not go on after Stop. It has new ones, with new seeds and "
        "new copies of the dataset.\n"
    )


def _resume(iterator: Any, loader: Any) -> bool:
    """Begin a pass with the same workers. Return whether they all answered."""
    timeout, iterator._next_data = iterator._timeout, _refuse
    try:
        iterator._timeout = timeout or _SILENT_WORKER_SECONDS
        type(iterator)._reset(iterator, loader)
    except RuntimeError:
        return False
    finally:
        iterator._timeout = timeout
    del iterator._next_data, iterator._reset
    return True
