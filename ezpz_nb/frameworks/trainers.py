"""What the modules for trainers, such as Lightning's, may tell recovery and the tracker of loops."""

from __future__ import annotations

import contextlib
import functools
import inspect
import shutil
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ezpz_nb.dist import get_rank
from ezpz_nb.frameworks import autolog

# Lists a trainer's counters, each as an object and the name of one of its attributes.
Counters = Callable[[Any], list[tuple[Any, str]]]


class Recovery(Protocol):
    def keep_in_sync(self, state: Any) -> None: ...

    def note_unwrapped(self, wrapper: Any) -> None: ...


class Loops(Protocol):
    def in_trainer(self, method: str) -> contextlib.AbstractContextManager[None]: ...

    def trainer_top(self, place: Any, can_hold: bool, keeps_previous: bool = False) -> None: ...

    def drop_marks(self) -> None: ...


# These are set on a rank that recovers from faults.
recovery: Recovery | None = None
loops: Loops | None = None


class TrainerPlace:
    """A place in a trainer's own loop, from which it can go on by its own means. Snapshots store these.

    This class is the place before the loop has begun, from which the call is simply made again.
    """

    problem = ""  # why it cannot go on exactly
    checkpoint = ""  # that has been written for it, and that stays until the trainer has loaded it

    def __init__(self, trainer: Any, method: str) -> None:
        self.trainer = trainer
        self.method = method
        self.arguments = calls[trainer]
        self.run = autolog.run_of(trainer)
        self.gradient_order: list[int] | None = None  # that the trainer's DDP had learnt by then

    def describe(self, is_left: bool) -> str:
        """Say what is done a second time. `is_left` tells whether the trainer had gone past this place."""
        return f"`{self.method}` starts again, since it had taken no step."

    def go_on(self, random: Any) -> Any:
        return self._call(self.arguments)

    def _call(self, arguments: dict[str, Any]) -> Any:
        autolog.go_on_in(self.trainer, self.run)
        going_on[self.trainer] = self
        try:
            return getattr(self.trainer, self.method)(**arguments)
        finally:
            going_on.pop(self.trainer, None)


going_on: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # until it has reached its place
calls: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()  # while it trains


@contextlib.contextmanager
def in_loop(trainer: Any, method: Any, arguments: Any, options: dict[str, Any]) -> Iterator[None]:
    """Wrap the call in which a trainer runs its loop."""
    if loops is None:
        yield
        return
    names = list(inspect.signature(method).parameters)[1:]
    calls[trainer] = {**dict(zip(names, arguments)), **options}
    try:
        with loops.in_trainer(method.__name__):
            loops.trainer_top(going_on.get(trainer) or TrainerPlace(trainer, method.__name__), can_hold=False)
            yield
    finally:
        calls.pop(trainer, None)


def note_arrival(trainer: Any) -> Any:
    """The trainer has loaded its checkpoint. Return the place that it goes on from, if it does."""
    place = going_on.pop(trainer, None)
    if place and place.checkpoint and get_rank() == 0:
        shutil.rmtree(place.checkpoint, ignore_errors=True)
    return place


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
