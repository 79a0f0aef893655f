"""What the modules for trainers, such as Lightning's, may tell recovery."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

# Lists a trainer's counters, each as an object and the name of one of its attributes.
Counters = Callable[[Any], list[tuple[Any, str]]]


class Recovery(Protocol):
    def keep_in_sync(self, state: Any) -> None: ...

    def note_unwrapped(self, wrapper: Any) -> None: ...


recovery: Recovery | None = None  # set on a rank that recovers from faults


class StepCount:
    """A trainer's place in its loop. A checkpoint records it, so it must be copied with the weights."""

    described_as = "the trainer's step count"

    def __init__(self, trainer: Any, counters: Counters) -> None:
        self._counters = functools.partial(counters, weakref.proxy(trainer))

    def state_dict(self) -> list[Any]:
        return [getattr(owner, name) for owner, name in self._counters()]

    def load_state_dict(self, values: list[Any]) -> None:
        for (owner, name), value in zip(self._counters(), values):
            setattr(owner, name, value)


_step_counts: weakref.WeakKeyDictionary[Any, StepCount] = weakref.WeakKeyDictionary()


def sync_step_count(trainer: Any, counters: Counters) -> None:
    _step_counts.clear()  # the garbage collector removes an earlier trainer at different times on each rank
    if recovery:
        _step_counts[trainer] = StepCount(trainer, counters)
        recovery.keep_in_sync(_step_counts[trainer])


def note_unwrapped(wrapper: Any) -> None:
    """The trainer is about to drop this wrapper, and to leave the user the module inside."""
    if recovery:
        recovery.note_unwrapped(wrapper)
