"""Wraps each update of training state, so that it is counted, agreed on, and not cut short by Stop.

The functions that take a `method` are the hooks that `hooks.py` installs. Snapshots name them.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import c10d
from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.versions import changes
from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device
from ezpz_nb.dist.wire import gather_objects
from ezpz_nb.frameworks import RankSet, trainers
from ezpz_nb.frameworks.hooking import Hook
from ezpz_nb.recovery import gradients, parts, pending
from ezpz_nb.recovery.parts import Part
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state.checksums import digest_state


class Guard:
    """Sees each step of an optimizer that is not inside another's. `begin` and `check` raise to refuse it."""

    def begin(self, part: Any) -> None:
        pass

    def check(self, part: Any) -> None:
        """The optimizer has returned."""

    def end(self, part: Any, finished: bool) -> None:
        pass


class _Status:
    """What the main thread is doing. Other threads read it."""

    def __init__(self) -> None:
        self.open: list[Part] = []  # the updates that are under way, outermost first
        self.ended_at = -math.inf
        # Called first before an optimizer's step, with all the ranks that are known to step with this one.
        self.announce: Callable[[RankSet], None] = lambda ranks: None
        # Called next, with the ranks that must agree on the step. It raises to refuse.
        self.permit: Callable[[RankSet], None] = lambda ranks: None
        # Called last. Reading a tensor here delays no vote, and cannot wait for a rank that has failed.
        self.observe: Callable[[], None] = lambda: None
        # Called after each update that is not inside another.
        self.conclude: Callable[[Part], None] = lambda part: None
        # Called in place of all these, for an update whose result a repair has given to this rank.
        self.skip: Callable[[Part], None] = lambda part: None
        self.guard = Guard()


status = _Status()
_NO_GUARD = Guard()


def note_replica(method: Hook, model: Any, /, *arguments: Any, **options: Any) -> None:
    """Making a replica is collective, so the members of its group make theirs in the same order."""
    pass_on(method, model, *arguments, **options)
    adapter = frameworks.model_of(model)
    assert isinstance(adapter, frameworks.ReplicaAdapter)
    group = c10d.name_of(adapter.process_group())
    registry.add(model, parts.Replica, registry.numbered(f"{group}:{method.__name__}"))
    pending.note_new_wrapper(model)
    adapter.forget_order()
    for place in list(trainers.going_on.values()):  # a trainer wraps its model again when it goes on
        if order := gather_objects(place.gradient_order, adapter.process_group())[0]:
            adapter.set_gradient_order(order)


def plain(method: Hook, item: Any, /, *arguments: Any, **options: Any) -> Any:
    return _Update(item).run(method, item, *arguments, **options)


def optimizer_step(method: Hook, optimizer: Any, /, *arguments: Any, **options: Any) -> Any:
    update = _Update(optimizer)
    if update.part and (delegate := _delegate_of(optimizer)) is not None:
        update.part.outer = registry.find(delegate)
        return pass_on(method, optimizer, *arguments, **options)
    closure: Any = options.get("closure", arguments[0] if arguments else None)
    if not callable(closure) or update.part is None:
        return update.run(method, optimizer, *arguments, **options)

    # A closure runs the forward and backward passes, so the update begins only after its first call, unless
    # the optimizer has changed the parameters before that.
    parameters = update.part.parameters()
    changes_before = changes(parameters)

    def evaluate(*given: Any, **named: Any) -> Any:
        if changes(parameters) != changes_before:
            update.begin()
        loss = pass_on(closure, *given, **named)
        update.begin()
        return loss

    if "closure" in options:
        options["closure"] = evaluate
    else:
        arguments = (evaluate, *arguments[1:])
    return update.call(method, optimizer, *arguments, **options)


def _delegate_of(optimizer: Any) -> Any:
    adapter = frameworks.optimizer_of(optimizer)
    return adapter.delegate() if adapter else None


def scaler_step(method: Hook, scaler: Any, /, optimizer: Any, *rest: Any, **options: Any) -> Any:
    """This counts as the optimizer's step even if the scaler skips that, since ranks need not skip alike."""
    if not scaler.is_enabled():
        return pass_on(method, scaler, optimizer, *rest, **options)
    if part := registry.find(scaler):
        part.optimizer = registry.find(optimizer)
    return _Update(optimizer).run(method, scaler, optimizer, *rest, **options)


def scheduler_step(method: Hook, scheduler: Any, /, *arguments: Any, **options: Any) -> Any:
    if part := registry.find(scheduler):
        part.optimizer = registry.find(getattr(scheduler, "optimizer", None))
    if getattr(scheduler, "last_epoch", 0) < 0:  # this is the step that its constructor takes
        return pass_on(method, scheduler, *arguments, **options)
    return plain(method, scheduler, *arguments, **options)


def average(method: Hook, averaged: Any, /, model: Any, *rest: Any, **options: Any) -> Any:
    part = registry.find(averaged)
    if part and not part.updates_in_cell:
        part.optimizer = registry.optimizer_of(model)
    return plain(method, averaged, model, *rest, **options)


@functools.cache
def hide_from_compiler() -> None:
    """This is not done at import, since loading the compiler takes seconds. The first optimizer loads it."""
    for name in ("is_skipped", "begin", "check", "end"):
        setattr(_Update, name, torch.compiler.disable(getattr(_Update, name)))


class _Update:
    def __init__(self, item: Any) -> None:
        self.part: Any = registry.find(item)
        self._has_begun = False
        self._guard = _NO_GUARD

    def run(self, method: Hook, /, *arguments: Any, **options: Any) -> Any:
        if self.is_skipped():
            return None
        self.begin()
        return self.call(method, *arguments, **options)

    def is_skipped(self) -> bool:
        """Whether a repair has given this rank the result of the update already."""
        part = self.part
        if part is None or part.updates_to_skip <= 0:
            return False
        part.updates_to_skip -= 1
        if isinstance(part, parts.Scaler):
            part.reset()
        status.skip(part)
        return True

    def call(self, method: Hook, /, *arguments: Any, **options: Any) -> Any:
        """As `run`, for a method during which somebody else calls `begin`."""
        finished = False
        try:
            result = pass_on(method, *arguments, **options)
            self.check()
            finished = True
            return result
        finally:
            self.end(finished)

    def begin(self) -> None:
        part = self.part
        if part is None or part in status.open or threading.current_thread() is not threading.main_thread():
            return
        outer = status.open[-1] if status.open else None
        if outer and (part.role != "optimizer" or getattr(outer, "is_sharded", False)):
            part.outer = outer
            return
        part.is_nested = outer is not None
        status.open.append(part)  # from here on, Stop waits
        try:
            _prepare(part, is_outermost=outer is None)
            guard = status.guard if outer is None and isinstance(part, parts.Optimizer) else _NO_GUARD
            guard.begin(part)
        except BaseException:
            status.open.remove(part)
            raise
        self._has_begun = True
        part.mid_update = True
        self._guard = guard

    def check(self) -> None:
        self._guard.check(self.part)

    def end(self, finished: bool) -> None:
        if not self._has_begun:
            return
        self._has_begun = False
        part = self.part
        self._guard.end(part, finished)
        if finished:
            part.updates += 1
            part.mid_update = False
            _note_pace(part)
        status.ended_at = time.monotonic()
        status.open.remove(part)
        if finished and not status.open:
            status.conclude(part)


def pacing_optimizer(part: Part) -> Part | None:
    """Return the optimizer after whose steps this part is updated."""
    if part.optimizer:
        return part.optimizer.outermost
    if registry.main_optimizer is None or registry.main_optimizer is part:
        return part.paced_by
    return registry.main_optimizer


def _note_pace(part: Part) -> None:
    optimizer = pacing_optimizer(part)
    if optimizer is None:
        return
    if part.paced_by is optimizer:
        part.optimizer_steps_per_update = optimizer.updates - part.optimizer_steps_at_last_update
    else:
        part.optimizer_steps_per_update = optimizer.updates // part.updates
    part.optimizer_steps_at_last_update = optimizer.updates
    part.paced_by = optimizer


def _prepare(part: Part, is_outermost: bool) -> None:
    # Reading a tensor would cancel the capture of a graph, and nothing is updated during one.
    if accelerator.is_capturing(own_device()):
        return
    if isinstance(part, parts.Optimizer):
        _prepare_optimizer(part, is_outermost)
    elif isinstance(part, parts.Average) and (ranks := part.shard_ranks()):
        status.permit(ranks)
    else:
        take_baseline(part)


def _prepare_optimizer(part: parts.Optimizer, is_outermost: bool) -> None:
    gradients.drop_before_update(part)
    pending.check_before_update(part.parameters)
    if part.ranks is None:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            part.ranks, part.is_sharded = registry.ranks_of(part)
        else:
            part.ranks = frozenset()
    if is_outermost:
        status.announce(part.ranks)
        # Replicas need not agree on a step, since one that is behind can be given a copy.
        status.permit(part.ranks if part.is_sharded else frozenset())
        status.observe()
    registry.note_update(part)
    if len(part.ranks) > 1 and not part.is_sharded:
        take_baseline(part)
        part.sample = part.take_sample()


def take_baseline(part: Part) -> None:
    if part.baseline is None:
        part.baseline = safe_digest(part)


def safe_digest(part: Part) -> str:
    """Return an empty text for a state that cannot be read. Such a state is never copied."""
    try:
        return digest_state(part.compared_state())
    except Exception:  # the user's state_dict() runs here
        return ""
