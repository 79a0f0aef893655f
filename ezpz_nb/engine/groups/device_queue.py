"""Knows whether an accelerator has carried out the collectives that this rank has queued on it.

Such a collective returns at once. When it is aborted, all that was queued behind it still runs, on
garbage. So an optimizer's step, and the end of a cell, first wait for the collectives before them.

A backend that cannot be aborted needs the wait too. Without it, a rank whose peer has died would stop in the
middle of a later step, or with its counters ahead of its weights, and its state would be of no use.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import accelerator
from ezpz_nb.engine.groups.gate import GroupAbandoned
from ezpz_nb.engine.groups.tracking import Groups

_ANSWER_SECONDS = 0.05


class DeviceQueue:
    def __init__(self, device: torch.device, groups: Groups) -> None:
        self._device = device
        self._module: Any = accelerator.module_of(device) if accelerator.is_accelerator(device.type) else None
        self._groups = groups
        self._settled = groups.counts()  # the counts up to which the device is known to have finished
        self._waiter = threading.Thread()
        # Other ranks may be taking the update already, so the kernel must not abort what this one waits for.
        self.delays_agreed_update = False

    def begin(self) -> None:
        if self._module:
            self._settled = self._groups.counts()

    def settle(self, for_agreed_update: bool = False) -> None:
        """Wait for the queued collectives, and raise if they may have been aborted."""
        if not self._module or (counts := self._groups.counts()) == self._settled:
            return
        if self._groups.any_asynchronous():
            self.delays_agreed_update = for_agreed_update
            try:
                pass_on(self._module.current_stream(self._device).synchronize)
            finally:
                self.delays_agreed_update = False
            if self._groups.any_aborted():
                raise GroupAbandoned("A collective that this rank had queued was aborted.")
        self._settled = counts

    def has_queued(self) -> bool:
        """Whether a collective has begun since the last wait for the device. This does not ask the device."""
        return self._groups.counts() != self._settled

    def is_unsettled(self) -> bool:
        """Whether the device is still working on queued collectives. Called on a side thread.

        Querying the driver can block with the GIL held, so a further thread synchronizes in its place.
        """
        if not self._module or self._groups.counts() == self._settled or not self._groups.any_asynchronous():
            return False
        waiter = self._waiter
        if not waiter.is_alive():
            waiter = threading.Thread(target=self._wait_aside, name="device queue", daemon=True)
            waiter.start()
            self._waiter = waiter
            waiter.join(_ANSWER_SECONDS)
        return waiter.is_alive()

    def is_lost(self) -> bool:
        """Whether the GPU has had a fatal error, so that this process cannot use it again."""
        try:
            if self._module:
                self._module.Event().record(self._module.current_stream(self._device))
        except RuntimeError:
            return True
        return False

    def _wait_aside(self) -> None:
        counts = self._groups.counts()
        with contextlib.suppress(RuntimeError), accelerator.from_any_thread(self._device):
            self._module.current_stream(self._device).synchronize()
            if not self._groups.any_aborted():
                self._settled = counts
