"""Measures where a rank's time goes during training, and how its memory grows. The kernel judges that."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil
import torch

from ezpz_nb.compat import loaders
from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import accelerator
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.engine.training import replicas
from ezpz_nb.engine.training.failing import never_raises
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.protocol.collective_counts import NEW_GROUP, group_of
from ezpz_nb.protocol.health import Fingerprints, Window
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry

# A window ends at the first update by which it has lasted this long, and has had this many.
WINDOW_SECONDS = 3.0
_WINDOW_UPDATES = 5
_MOST_UNREAD_BATCHES = 64


class DataWaits:
    """Adds up the time for which a rank, and its device too, waits for batches from a DataLoader."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = accelerator.module_of(device) if accelerator.is_accelerator(device.type) else None
        self._seconds = 0.0
        self._events: deque[tuple[Any, Any]] = deque(maxlen=_MOST_UNREAD_BATCHES)
        self._is_fetching = False  # a data set may read from another DataLoader

    def fetch(self, method: Callable[[Any], Any], iterator: Any) -> Any:
        if self._is_fetching or not tracker.has_updated or not tracker.is_on:
            return pass_on(method, iterator)
        self._is_fetching = True
        try:
            began = self._now()
            batch = pass_on(method, iterator)
            self._add(began, self._now())
            return batch
        finally:
            self._is_fetching = False

    def take_seconds(self) -> float:
        self._read_events()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _now(self) -> Any:
        """A device's own clock leaves out the time in which it still worked on the previous batch."""
        if self._module is None:
            return time.perf_counter()
        if accelerator.is_capturing(self._device):
            return None
        event = self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self._device))
        return event

    def _add(self, began: Any, ended: Any) -> None:
        if self._module is None:
            self._seconds += ended - began
        elif began is not None and ended is not None:
            self._read_events()
            self._events.append((began, ended))

    def _read_events(self) -> None:
        while self._events and self._events[0][1].query():
            began, ended = self._events.popleft()
            self._seconds += began.elapsed_time(ended) / 1000


class Measurer:
    def __init__(
        self,
        device: torch.device,
        groups: Groups,
        interval: float,
        send: Callable[[Window | None, list[Fingerprints]], None],
    ) -> None:
        """`interval` is the least number of seconds between two messages."""
        self._device = device
        self._groups = groups
        self._interval = interval
        self._send = send
        self._process = psutil.Process()
        self._data_waits = DataWaits(device)
        self.begin_cell()

    def install(self) -> None:
        loaders.around_batches(self._data_waits.fetch)

    def begin_cell(self) -> None:
        self._began: float | None = None  # the window, at an update
        self._parameters: list[replicas.Samples] = []
        self._sent_at = time.monotonic()

    @never_raises
    def end_cell(self) -> None:
        self._began = None
        if self._parameters:
            self._report(None)

    @property
    def wants_samples(self) -> bool:
        return self._began is not None and torch.distributed.is_initialized()

    def add_sample(self, is_waiting: bool) -> None:
        """A side thread calls this at regular times, with whether the rank is waiting for a collective."""
        self._samples += 1
        self._samples_waiting += is_waiting

    @never_raises
    def before_update(self, optimizer: parts.Optimizer) -> None:
        if replicas.is_due(optimizer):
            self._parameters += replicas.take_samples(optimizer, self._groups)
        now = time.monotonic()
        if self._began is None:
            self._begin_window(now)
        elif registry.main_optimizer in (optimizer, None):
            self._updates += 1
        assert self._began is not None
        if self._updates >= _WINDOW_UPDATES and now - self._began >= max(WINDOW_SECONDS, self._interval):
            self._report(self._measure(now - self._began))
            self._begin_window(now)
        elif self._parameters and now - self._sent_at >= max(WINDOW_SECONDS, self._interval):
            self._report(None)

    def _begin_window(self, now: float) -> None:
        self._updates = self._samples = self._samples_waiting = 0
        self._counts = self._groups.counts()
        self._cpu_seconds = time.thread_time()
        self._data_waits.take_seconds()
        self._began = now

    def _measure(self, seconds: float) -> Window:
        waiting = self._samples_waiting / max(1, self._samples)
        device_memory = 0
        if accelerator.is_accelerator(self._device.type):
            device_memory = accelerator.memory_function(self._device, "memory_allocated")(self._device)
        else:  # a backward pass counts as a collective, and most of it may be this rank's own work
            waiting = min(waiting, 1 - (time.thread_time() - self._cpu_seconds) / seconds)
        moved = [name for name, count in self._groups.counts().items() if count != self._counts.get(name)]
        memory = self._process.memory_info()
        return {
            "updates": self._updates,
            "data_share": self._data_waits.take_seconds() / seconds,
            "waiting_share": waiting,
            "groups": sorted({group_of(name) for name in moved} - {NEW_GROUP}),
            # The shared part has the files that are mapped, which fill as a data set is read.
            "memory": memory.rss - getattr(memory, "shared", 0),
            "device_memory": device_memory,
        }

    def _report(self, window: Window | None) -> None:
        arrived = [each for each in self._parameters if each.have_arrived()]
        self._parameters = [each for each in self._parameters if each not in arrived]
        self._sent_at = time.monotonic()
        self._send(window, [each.fingerprints() for each in arrived])
