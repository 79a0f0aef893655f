"""Calls that users often make on rank 0 alone, and which must not end in a silent hang."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.compat.abilities import RECOVER
from ezpz_nb.compat.store import peek
from ezpz_nb.dist import placement, wire, world
from ezpz_nb.dist.logs import notice
from ezpz_nb.protocol.errors import EzpzError, UsageError

NOTICE_SECONDS = 10.0
_HEAD_START_SECONDS = 5.0
_WRITING, _DONE = "writing", "done"
_calls: Counter[str] = Counter()


def meet(call: str, value: Any = None) -> list[Any]:
    """Collective: return the value of each rank. If a rank does not come, the user is told why it must."""
    if wire.is_single_process(call) or placement.world_size() == 1:
        return [value]
    rule = f"All ranks must call {call}."
    # Rank 0 is the one that tends to be alone, and also the one for which all others wait with good reason.
    seconds = NOTICE_SECONDS if placement.current().rank == 0 else 12 * NOTICE_SECONDS
    timer = threading.Timer(seconds, _say_once, [f"Rank {placement.current().rank} is waiting. {rule}"])
    timer.daemon = True
    try:
        if not world.is_held():  # a notebook notices by itself that a rank waits in vain
            timer.start()
        gathered = wire.gather_objects((call, value))
    except RuntimeError as error:
        if world.is_held():
            raise
        raise UsageError(f"Another rank has ended or has not come. {rule}") from error
    finally:
        timer.cancel()
    if any(type(each) is not tuple or each[:1] != (call,) for each in gathered):
        raise UsageError(f"Another rank is in a different call. {rule}")
    return [each for _, each in gathered]


@functools.cache
def _say_once(message: str) -> None:
    notice(message)


def once_among_callers(write: Callable[[], None], path: Path) -> None:
    """Write what every rank has a copy of. Any ranks may call this, and each returns once it is written.

    Rank 0 writes and waits for nobody. If it does not come soon, the first of the others takes its place.
    """
    if not placement.has_group() or placement.world_size() == 1:
        write()
        return
    store = world.default_store()
    key = _key_of_call(path)
    must_write = placement.current().rank == 0
    try:
        while not must_write:
            must_write = not _wait_for_writer(store, key, path)
            if must_write or path.exists():
                break
            key = _key_of_call(path)  # that was an earlier call of rank 0 alone, whose files are gone
    except RuntimeError:  # rank 0 served the store, and has ended
        write()
        return
    if not must_write:
        return
    outcome = "its writer was stopped"
    try:
        store.set(key, _WRITING)
        write()
        outcome = _DONE
    except Exception as error:
        outcome = str(error) or type(error).__name__
        raise
    finally:
        store.set(key, outcome)


def _key_of_call(path: Path) -> str:
    """Calls match by the collectives that came before, since rank 0 may have made earlier ones alone."""
    group = dist.group.WORLD
    collectives = c10d.operations_begun(group) if RECOVER.on and not c10d.why_uncounted(group) else 0
    moment = f"{world.count_faults()}/{collectives}/{path}"
    _calls[moment] += 1
    return f"ezpz_nb/written/{moment}/{_calls[moment]}"


def _wait_for_writer(store: Any, key: str, path: Path) -> bool:
    """Return False if this rank must write."""
    deadline = time.monotonic() + _HEAD_START_SECONDS
    has_tried = False
    while (state := peek(store, key)) in ("", _WRITING):
        if not state and not has_tried and time.monotonic() > deadline:
            has_tried = True
            if store.add(f"{key}/substitutes", 1) == 1:
                return False
        time.sleep(0.02)
    if state != _DONE:
        raise EzpzError(f"{path} was not written: {state}")
    return True
