"""Watches a rank from a side thread: sends its output while a cell runs, and says when it stands still."""

from __future__ import annotations

import threading
import time
from typing import Any

import psutil
import torch

from ezpz_nb.engine import stacks
from ezpz_nb.engine.device_queue import DeviceQueue
from ezpz_nb.engine.groups import Groups
from ezpz_nb.engine.outbox import Outbox
from ezpz_nb.protocol.events import Vitals

_PUMP_SECONDS = 0.05
_STALLED_SECONDS = 3.0
# The kernel takes in about this many reports a second, however many ranks there are.
_VITALS_A_SECOND = 256


class Monitor:
    def __init__(
        self, outbox: Outbox, groups: Groups, queue: DeviceQueue, device: torch.device, world_size: int
    ) -> None:
        self.busy = threading.Event()
        self._outbox = outbox
        self._groups = groups
        self._queue = queue
        self._device = device
        self._interval = max(1.0, world_size / _VITALS_A_SECOND)
        self._process = psutil.Process()
        self._place: Any = None
        self._arrived = 0.0
        threading.Thread(target=self._watch, name="monitor", daemon=True).start()

    def memory(self) -> tuple[int, int]:
        allocated = getattr(getattr(torch, self._device.type, None), "memory_allocated", None)
        return self._process.memory_info().rss, allocated(self._device) if allocated else 0

    def probe(self) -> dict[str, Any]:
        """Say where the main thread is, for how long it has been seen there, and what it has begun."""
        frames, ledger, now = stacks.main_frames(), self._groups.ledger(), time.monotonic()
        place = (self._outbox.cell, ledger, [(id(frame), line) for frame, line in frames])
        if place != self._place:
            self._place, self._arrived = place, now
        return {
            "ledger": ledger,
            "call": stacks.communication_call(frames),
            "where": stacks.cell_line(frames),
            "seconds": now - self._arrived,
        }

    def _watch(self) -> None:
        due = 0.0
        while True:
            if self.busy.wait(5 * self._interval):
                time.sleep(_PUMP_SECONDS)
                self._outbox.pump()
            if time.monotonic() >= due:
                due = time.monotonic() + self._interval
                self._outbox.send_ahead(Vitals(*self.memory(), stalled=self._is_stalled()))

    def _is_stalled(self) -> bool:
        probe = self.probe() if self.busy.is_set() else None
        if not probe or probe["seconds"] < _STALLED_SECONDS:
            return False
        return bool(probe["call"]) or self._queue.is_unsettled()
