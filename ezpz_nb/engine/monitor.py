"""Watches a rank from a side thread: sends its output while a cell runs, and reports when it is stalled."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import psutil
import torch

from ezpz_nb.dist import accelerator
from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.groups import traffic
from ezpz_nb.engine.groups.device_queue import DeviceQueue
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.engine.termination import Termination
from ezpz_nb.engine.training.measuring import Measurer
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.protocol.events import IDLE_INTERVALS, Vitals, vitals_interval
from ezpz_nb.protocol.replies import VOTE, Whereabouts
from ezpz_nb.recovery.updates import status

_PUMP_SECONDS = 0.05
_STALLED_SECONDS = 3.0
_LONG_CELL_SECONDS = 30.0  # from then on, a cell is worth saving even if it does not train


class Monitor:
    def __init__(
        self,
        outbox: Outbox,
        groups: Groups,
        queue: DeviceQueue,
        measurer: Measurer,
        device: torch.device,
        world_size: int,
    ) -> None:
        self.busy = threading.Event()
        self.termination = Termination()
        self.work = 0  # see `Vitals`
        self._cell_began = 0.0
        self._outbox = outbox
        self._groups = groups
        self._queue = queue
        self._measurer = measurer
        self._device = device
        self._interval = vitals_interval(world_size)
        self._process = psutil.Process()
        self._progress: Any = None
        self._progressed_at = 0.0
        self._device_read_at = 0.0
        self._device_memory = 0
        self._utilization: int | None = None
        self._has_utilization = accelerator.is_accelerator(device.type)
        threading.Thread(target=self._watch, name="monitor", daemon=True).start()

    def begin_cell(self) -> None:
        self._cell_began = time.monotonic()
        self.busy.set()

    def note_update(self) -> None:
        self.work += 1

    def memory(self) -> tuple[int, int]:
        return self._process.memory_info().rss, self._device_memory

    def read_device(self, at_most_every: float = 0.0) -> None:
        """Read how much device memory is allocated.

        Only the main thread may call this. Another could wait for the allocator's lock with the GIL held.
        """
        is_due = time.monotonic() >= self._device_read_at + at_most_every
        if is_due and accelerator.is_accelerator(self._device.type):
            self._device_read_at = time.monotonic()
            with contextlib.suppress(RuntimeError):  # the GPU has had a fatal error
                memory_allocated = accelerator.memory_function(self._device, "memory_allocated")
                self._device_memory = memory_allocated(self._device)

    def probe(self) -> Whereabouts:
        frames = stacks.main_frames()
        received, at_rest = traffic.measure()
        is_mid_update = any(part.mid_update for part in list(status.open))
        return {
            "counts": self._groups.counts(),
            "call": self._call(frames),
            "where": stacks.cell_line(frames),
            "traffic": received,
            "at_rest": at_rest,
            "asynchronous": self._groups.any_asynchronous(),
            "unsettled": self._queue.is_unsettled(),
            "updating": is_mid_update or self._queue.delays_agreed_update,
            "refusal": self._groups.refusal(),
        }

    def send_vitals(self) -> None:
        is_terminating = self.termination.is_pending
        vitals = Vitals(*self.memory(), self._is_stalled(), self.work, is_terminating, self._utilization)
        self._outbox.send_ahead(vitals)

    def _read_utilization(self) -> None:
        """torch asks the vendor's management library, which takes none of the device's locks."""
        read = self._has_utilization and getattr(accelerator.module_of(self._device), "utilization", None)
        try:
            self._utilization = int(read(self._device)) if read else None
        except Exception:  # that library is missing, or does not serve this device
            self._utilization, self._has_utilization = None, False

    def _is_waiting_for_collective(self) -> bool:
        if accelerator.is_accelerator(self._device.type) and self._groups.any_asynchronous():
            return self._queue.has_queued()
        return bool(self._call(stacks.main_frames()))

    def _call(self, frames: stacks.Frames) -> str:
        return VOTE if self._groups.is_voting() else stacks.communication_call(frames)

    def _watch(self) -> None:
        due = 0.0
        while True:
            if self.busy.wait(IDLE_INTERVALS * self._interval):
                time.sleep(_PUMP_SECONDS)
                self._outbox.pump()
                if self._measurer.wants_samples:
                    self._measurer.add_sample(self._is_waiting_for_collective())
            if time.monotonic() >= due:
                due = time.monotonic() + self._interval
                if self.busy.is_set() and time.monotonic() > self._cell_began + _LONG_CELL_SECONDS:
                    self.work += 1
                self._read_utilization()
                self.send_vitals()
                tracker.wake()  # a loop that was quick may have become slow

    def _is_stalled(self) -> bool:
        """Whether the cell has been waiting in one communication call for several seconds."""
        if not self.busy.is_set():
            return False
        frames = stacks.main_frames()
        now = time.monotonic()
        lines = [(id(frame), line) for frame, line in frames]
        progress = (self._outbox.cell, self._groups.counts(), status.ended_at, lines)
        if progress != self._progress:
            self._progress = progress
            self._progressed_at = now
        if now - self._progressed_at < _STALLED_SECONDS:
            return False
        return bool(self._call(frames)) or self._queue.is_unsettled()
