"""Follows every storage that torch's operators make or read, and keeps a ledger for each device.

It works as torch's own MemTracker does: a dispatch mode sees the storages, and weak references tell when
they are freed. That class itself knows no lines, and refuses a second step of a model.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ezpz_nb.compat import dispatch
from ezpz_nb.compat.autograd import unwatched
from ezpz_nb.profile.tensors import census
from ezpz_nb.profile.tensors.kinds import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, OTHER, PARAMETERS
from ezpz_nb.profile.tensors.ledger import BEFORE, Block, Ledger, Site
from ezpz_nb.profile.tensors.sites import NO_LINE, MainFrames, Sites

_ACCUMULATE_GRADIENT = "torch::autograd::AccumulateGrad"


class _Tracked(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage, with its place in a ledger."""

    block: Block
    key = 0
    ledger: Ledger | None = None  # it stays None if the storage has no memory, as on the meta device


class Tracker:
    def __init__(self, main_frames: MainFrames, variables: Mapping[str, Any]) -> None:
        self.ledgers: dict[torch.device, Ledger] = {}
        self.sites = Sites(main_frames, variables, self._on_new_model)
        self.seconds = 0.0
        self._tracked: dict[int, _Tracked] = {}  # by the id of the storage
        # A storage may be freed on any thread and at any moment, so its callback only appends to this.
        self._freed: deque[_Tracked] = deque()
        self._changed: set[Ledger] = set()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._started = 0.0
        self._is_on = False

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        self._take_census(BEFORE)
        for ledger in self.ledgers.values():
            ledger.begin()
        self._started = time.monotonic()
        self._is_on = True
        try:
            with (
                register_optimizer_step_pre_hook(self._on_step),
                register_optimizer_step_post_hook(self._on_step),
                self._following_resizes(),
                dispatch.watching(self.run, keeps_compiled=True),
            ):
                yield
        finally:
            with self._lock:
                self._is_on = False
                self.seconds = time.monotonic() - self._started
                self._take_census(Site(NO_LINE, ""))
                for ledger in self.ledgers.values():
                    ledger.end(self.seconds)
                self._tracked.clear()
                self._freed.clear()

    def ledger_of(self, device: torch.device) -> Ledger:
        if device not in self.ledgers:
            self.ledgers[device] = Ledger(functools.partial(census.allocator_count, device))
        return self.ledgers[device]

    def run(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if os.getpid() != self._process:  # a loader's worker, whose copy of the lock may be held for ever
            return operator(*arguments, **options)
        if self._freed:
            with self._lock:
                self._remove_freed()
                self._sample(BEFORE)
        result = operator(*arguments, **options)
        with self._lock:
            if self._is_on:  # a collective's callback may run after the cell has ended
                self._note_operator(operator, _tensors_in((*arguments, *options.values())), result)
        return result

    def _note_operator(self, operator: Any, inputs: list[torch.Tensor], result: Any) -> None:
        self._remove_freed()
        node = dispatch.running_node()
        is_gradient = node is not None and node[1] == _ACCUMULATE_GRADIENT
        has_new_node = self.sites.has_new_node()
        site = None
        if has_new_node:
            site = self.sites.here(node and node[0])
            self.sites.note_node(site)
        outputs = _tensors_in((result,))
        for tensor in (*inputs, *outputs):
            for storage in census.storages_of(tensor):
                tracked = self._tracked.get(id(storage))
                if tracked is None or tracked.block.size != storage.nbytes():
                    site = site or self.sites.here(node and node[0])
                    kind = ACTIVATIONS if has_new_node or node or site.module else OTHER
                    if is_gradient and tracked is None and _is_written(tensor, operator, outputs):
                        # Only C++ holds it, as with DDP's buckets. No operator of this cell has made it.
                        tracked = self._track(storage, GRADIENTS, BEFORE)
                    else:
                        tracked = self._track(storage, kind, site)
                if type(tensor) is nn.Parameter and tracked.block.kind != PARAMETERS:
                    site = site or self.sites.here()
                    self._label(tracked, PARAMETERS, site.module)
        if is_gradient:
            self._note_gradients(outputs)
        elif getattr(operator, "namespace", "") == "c10d":
            self._note_buffers(inputs)
        self._sample(site or BEFORE)

    def _note_gradients(self, tensors: list[torch.Tensor]) -> None:
        owner = self._owner_of(dispatch.running_leaf())
        for tracked in self._entries(tensors):
            self._label(tracked, GRADIENTS, owner)

    def _note_buffers(self, tensors: list[torch.Tensor]) -> None:
        """What a framework gathers or reduces during a forward or backward pass is no activation."""
        for tracked in self._entries(tensors):
            if tracked.ledger and tracked.block.kind == ACTIVATIONS:
                tracked.ledger.change_kind(tracked.block, OTHER)

    def _entries(self, tensors: Iterable[torch.Tensor]) -> list[_Tracked]:
        storages = [storage for tensor in tensors for storage in census.storages_of(tensor)]
        return [tracked for storage in storages if (tracked := self._tracked.get(id(storage))) is not None]

    def _owner_of(self, parameter: Any) -> str:
        entries = self._entries([parameter]) if isinstance(parameter, torch.Tensor) else []
        return entries[0].block.owner if entries else ""

    def _track(self, storage: torch.UntypedStorage, kind: int, site: Site) -> _Tracked:
        """Add a new storage, or follow a change in the size of a known one."""
        block = Block(storage.nbytes(), kind, site)
        tracked = self._tracked.get(id(storage))
        if tracked is None:
            tracked = _Tracked(storage, self._freed.append)
            tracked.key, tracked.block = id(storage), block
            device = storage.device
            tracked.ledger = None if device.type == "meta" else self.ledger_of(device)
        elif tracked.block.size == block.size:
            return tracked
        else:
            block.kind, block.owner = tracked.block.kind, tracked.block.owner
            if tracked.ledger:
                tracked.ledger.remove(tracked.block)
        tracked.block = block
        self._tracked[tracked.key] = tracked
        if tracked.ledger:
            (tracked.ledger.add_old if site is BEFORE else tracked.ledger.add)(block)
            self._changed.add(tracked.ledger)
        return tracked

    def _label(self, tracked: _Tracked, kind: int, owner: str = "") -> None:
        if tracked.ledger and kind < tracked.block.kind:
            tracked.ledger.change_kind(tracked.block, kind)
        if owner and owner != tracked.block.owner:
            tracked.block.owner = _common_module(tracked.block.owner, owner) or owner

    def _note_uses(self, uses: Iterable[census.Use], site: Site) -> None:
        for tensor, kind, owner in uses:
            for storage in census.storages_of(tensor):
                self._remove_freed()  # a new storage may have the id of one that has just gone
                self._label(self._track(storage, kind, site), kind, owner)

    def _remove_freed(self) -> None:
        while self._freed:
            tracked = self._freed.popleft()
            self._tracked.pop(tracked.key, None)
            if tracked.ledger:
                tracked.ledger.remove(tracked.block)
                self._changed.add(tracked.ledger)

    def _sample(self, site: Site) -> None:
        while self._changed and self._is_on:
            self._changed.pop().sample(time.monotonic() - self._started, site)

    def _take_census(self, site: Site) -> None:
        objects = census.live_objects()
        models = [self.sites.add_model(model) for model in census.outermost_modules(objects)]
        self._note_uses(census.all_uses(objects, models), site)
        for each in objects:
            if isinstance(each, Optimizer):
                self._note_owners_of_state(each)

    def _on_new_model(self, named_modules: census.NamedModules) -> None:
        self._note_uses(census.uses_in_model(named_modules), self.sites.here())

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        with self._lock, unwatched():
            site = self.sites.here()
            self._note_uses(census.uses_in_optimizer(optimizer), site)
            self._note_owners_of_state(optimizer)
            self._sample(site)

    def _note_owners_of_state(self, optimizer: Optimizer) -> None:
        for parameter, tensors in census.optimizer_state(optimizer):
            owner = self._owner_of(parameter)
            for tracked in self._entries(tensors):
                self._label(tracked, OPTIMIZER_STATE, owner)

    @contextlib.contextmanager
    def _following_resizes(self) -> Iterator[None]:
        """FSDP frees and allocates parameters by resizing their storages, which is no operator."""
        original = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:
            result = original(storage, size)
            with self._lock:
                if self._is_on:
                    self._remove_freed()
                    site = self.sites.here()
                    self._track(storage, OTHER, site)
                    self._sample(site)
            return result

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            torch.UntypedStorage.resize_ = original  # type: ignore[method-assign]


def _common_module(first: str, second: str) -> str:
    """One storage may serve several modules, as a bucket of gradients does."""
    pairs = zip(first.split("."), second.split("."))
    return ".".join(part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            found += _tensors_in(value)
    return found


def _is_written(tensor: torch.Tensor, operator: Any, outputs: list[torch.Tensor]) -> bool:
    return bool(dispatch.signature(operator).written) and any(tensor is each for each in outputs)
