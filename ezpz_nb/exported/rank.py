"""A rank of an exported script. It is set up as a notebook's rank is, but nothing is saved or repaired."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ezpz_nb.dist import get_placement, world
from ezpz_nb.engine.execution.following import NotebookSettings
from ezpz_nb.engine.integrations import default_group, environment
from ezpz_nb.exported.kernel import KernelEnded, KernelProcess
from ezpz_nb.frameworks.lookup import for_each_adapter
from ezpz_nb.history import automatic, run
from ezpz_nb.history import cell as metrics
from ezpz_nb.history.pipeline.gatherer import AUTOMATIC_RUN
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.job.hosts.network import reachable_address
from ezpz_nb.job.schedulers import job_hosts
from ezpz_nb.protocol.metrics import RunFile

_LONGEST_CELL = timedelta(days=7)
_METRICS_SECONDS = 60.0
_NOT_RECORDED = "Only a notebook records a loop that logs nothing: call ezpz.log(loss=...) in it."


class Rank:
    def __init__(self, kernel_command: list[str] | None) -> None:
        place = get_placement()
        self.number, self.world_size = place.rank, place.world_size
        self.cell = 0
        self.is_finished = False
        self.address = None
        if len(set(place.hosts)) > 1:
            self.address = reachable_address(os.environ.get("EZPZ_NB_INTERFACE"), job_hosts(os.environ))[1]
        self.kernel = None
        if kernel_command and self.number == 0:
            self.kernel = KernelProcess(kernel_command, self.address)
            register_optimizer_step_post_hook(self._note_step)
        self._has_stepped = False
        self._settings = NotebookSettings(None, list(sys.path))
        # A group of our own, so that ranks can wait for a long cell without the default group's time-out.
        self._group = dist.new_group(backend="gloo", timeout=_LONGEST_CELL)
        self._is_in_cell = False
        self.is_on_cluster = world.is_held()  # under %run, where the cluster has set all of this up
        if not self.is_on_cluster:
            self._set_up()

    def _set_up(self) -> None:
        world.hold()
        default_group.adopt()
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            environment.imitate_torchrun("ezpz_nb")
        environment.hide_launcher()
        for_each_adapter(lambda adapter: adapter.install(False))
        service.start()
        atexit.register(self._at_exit, os.getpid())

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _at_exit(self, pid: int) -> None:
        if pid != os.getpid():
            return
        world.release()
        if not self.is_finished and not hasattr(sys, "last_value"):  # which an uncaught exception sets
            print(f"Rank {self.number} has exited before the script's last cell.", file=sys.stderr)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on every rank."""
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self._group)
        return values

    def from_kernel(self) -> Any:
        """Return on every rank what the kernel sends next."""
        values: list[Any] = [None]
        try:
            values[0] = self.kernel.receive() if self.kernel else None
        except KernelEnded as error:
            print(error, file=sys.stderr, flush=True)
            values[0] = error
        dist.broadcast_object_list(values, 0, self._group)
        if isinstance(values[0], KernelEnded):
            self.is_finished = True
            raise SystemExit(1 if self.kernel else 0)  # so that the launcher names rank 0, and no other
        return values[0]

    def to_kernel(self, value: Any) -> None:
        """Send rank 0's value."""
        if self.kernel:
            self.kernel.send(value)

    def meet(self) -> None:
        """End the present cell, and wait until every rank and the kernel have ended theirs."""
        sys.stdout.flush()
        receipts = self.gather(metrics.end() if self._is_in_cell else 0)
        self._is_in_cell = False
        runs = self._collect(receipts)
        settings = self.from_kernel()
        self.to_kernel(runs)
        if settings:
            self._settings.follow(cast(Any, settings))

    def _collect(self, receipts: list[int]) -> list[RunFile]:
        has_stepped, self._has_stepped = self._has_stepped, False
        if self.number != 0:
            return []
        if not any(receipts):
            # In place of the run that a notebook would have made, %ezpz_metrics must not take an earlier one.
            missing = RunFile(id=AUTOMATIC_RUN, name=AUTOMATIC_RUN, path="", problem=_NOT_RECORDED)
            return [missing] if has_stepped and automatic.is_enabled() else []
        metrics.collect({rank: receipt for rank, receipt in enumerate(receipts) if receipt}, _METRICS_SECONDS)
        return [each.file() for each in service.gatherer.active()]

    def begin_cell(self, ranks: Sequence[int]) -> None:
        self.cell += 1
        if self.is_on_cluster:
            run.set_default(None)
        elif self.number in ranks or self.number == 0:  # rank 0 writes the metrics of every cell
            metrics.begin(self.cell, ranks)
            self._is_in_cell = True
