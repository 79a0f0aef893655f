"""Brackets each update of training state, so that it is counted, agreed on, and not cut short by Stop."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.versions import changes
from ezpz_nb.recovery import gradients, parts, pending
from ezpz_nb.recovery.parts import Part, Team
from ezpz_nb.recovery.registry import registry
from ezpz_nb.recovery.state import digest
from ezpz_nb.recovery.tensors import is_instance


class Guard:
    """Sees each outermost update of an optimizer. `begin` and `check` raise to refuse it."""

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
        # Called ahead of an optimizer's update, with the ranks that must agree on it. It raises to refuse.
        self.permit: Callable[[Team], None] = lambda team: None
        # Called ahead of that, with all the ranks that are known to update with this one.
        self.announce: Callable[[Team], None] = lambda team: None
        self.guard = Guard()


status = _Status()
_NO_GUARD = Guard()


def plain(method: Callable[..., Any], item: Any, /, *arguments: Any, **options: Any) -> Any:
    return _Update(item).run(method, item, *arguments, **options)


def optimizer_step(method: Callable[..., Any], optimizer: Any, /, *arguments: Any, **options: Any) -> Any:
    closure, update = options.get("closure", arguments[0] if arguments else None), _Update(optimizer)
    if update.part and is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        # It has no state of its own, and is also stepped for the batches that only accumulate.
        update.part.inside = registry.find(optimizer.optimizer)
        return pass_on(method, optimizer, *arguments, **options)
    if not callable(closure) or update.part is None:
        return update.run(method, optimizer, *arguments, **options)
    # A closure holds the forward and backward passes, so as a rule the update begins only after it.
    parameters = update.part.parameters()
    before = changes(parameters)

    def evaluate(*given: Any, **named: Any) -> Any:
        if changes(parameters) != before:
            update.begin()
        loss = pass_on(closure, *given, **named)
        update.begin()
        return loss

    if "closure" in options:
        options["closure"] = evaluate
    else:
        arguments = (evaluate, *arguments[1:])
    return update.around(method, optimizer, *arguments, **options)


def scaler_step(
    method: Callable[..., Any], scaler: Any, /, optimizer: Any, *rest: Any, **options: Any
) -> Any:
    """It counts as the optimizer's update even if it skips that, which ranks need not do alike."""
    if not scaler.is_enabled():
        return pass_on(method, scaler, optimizer, *rest, **options)
    if part := registry.find(scaler):
        part.leader = registry.find(optimizer)
    return _Update(optimizer).run(method, scaler, optimizer, *rest, **options)


def scheduler_step(method: Callable[..., Any], scheduler: Any, /, *arguments: Any, **options: Any) -> Any:
    if part := registry.find(scheduler):
        part.leader = registry.find(getattr(scheduler, "optimizer", None))
    if getattr(scheduler, "last_epoch", 0) < 0:  # its constructor takes a step
        return pass_on(method, scheduler, *arguments, **options)
    return plain(method, scheduler, *arguments, **options)


def average(method: Callable[..., Any], averaged: Any, /, model: Any, *rest: Any, **options: Any) -> Any:
    part = registry.find(averaged)
    if part and part.updates == part.updates_before:
        part.leader = registry.trainer_of(model)
    return plain(method, averaged, model, *rest, **options)


@functools.cache
def hide_from_compiler() -> None:
    """Not at import, since loading the compiler takes seconds. The first optimizer loads it anyway."""
    for name in ("begin", "check", "end"):
        setattr(_Update, name, torch.compiler.disable(getattr(_Update, name)))


class _Update:
    def __init__(self, item: Any) -> None:
        self.part: Any = registry.find(item)
        self._begun = False
        self._guard = _NO_GUARD

    def run(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self.begin()
        return self.around(method, *arguments, **options)

    def around(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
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
        if outer and (part.role != "optimizer" or getattr(outer, "together", False)):
            part.inside = outer
            return
        part.nested = outer is not None
        status.open.append(part)  # from here on, Stop waits
        try:
            _prepare(part, outer is None)
            guard = status.guard if outer is None and isinstance(part, parts.Optimizer) else _NO_GUARD
            guard.begin(part)
        except BaseException:
            status.open.remove(part)
            raise
        self._begun = part.torn = True
        self._guard = guard

    def check(self) -> None:
        self._guard.check(self.part)

    def end(self, finished: bool) -> None:
        if not self._begun:
            return
        part, self._begun = self.part, False
        self._guard.end(part, finished)
        if finished:
            part.updates, part.torn = part.updates + 1, False
            if (leader := leader_of(part)) is not None:
                part.pace = (
                    leader.updates - part.led if part.timed_by is leader else leader.updates // part.updates
                )
                part.led, part.timed_by = leader.updates, leader
        status.ended_at = time.monotonic()
        status.open.remove(part)


def leader_of(part: Part) -> Part | None:
    """The optimizer by whose updates this part's are timed."""
    if part.leader:
        return part.leader.outermost
    return part.timed_by if registry.senior in (None, part) else registry.senior


def _prepare(part: Part, outermost: bool) -> None:
    # Reading a tensor would cancel the capture of a CUDA graph, and nothing is updated during one.
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    if isinstance(part, parts.Average) and (shards := part.shards()):
        status.permit(shards)
        return
    if not isinstance(part, parts.Optimizer):
        take_baseline(part)
        return
    gradients.drop_before_update(part)
    pending.check_before_update(part.parameters)
    if part.team is None:
        several = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        part.team, part.together = registry.team(part) if several else (frozenset(), False)
    if outermost:
        status.announce(part.team)
        status.permit(part.team if part.together else frozenset())
    registry.note_update(part)
    if len(part.team) > 1 and not part.together:
        take_baseline(part)
        part.sample = part.take_sample()


def take_baseline(part: Part) -> None:
    if part.baseline is None:
        part.baseline = safe_digest(part)


def safe_digest(part: Part) -> str:
    """Empty for a state that cannot be read, which is then never copied."""
    try:
        return digest(part.compared())
    except Exception:  # the user's code runs here
        return ""
