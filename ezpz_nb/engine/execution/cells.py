"""Runs one cell on this rank and reports how it ended."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution import failures, out_of_memory
from ezpz_nb.engine.execution.cut_off import CutOffCells
from ezpz_nb.engine.execution.failed_cell import FailedCell
from ezpz_nb.engine.execution.open_bars import OpenBars
from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.execution.resuming import Resumer
from ezpz_nb.engine.execution.shell import ZMQRankShell, is_stop
from ezpz_nb.engine.groups.device_queue import DeviceQueue
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.history import cell as metrics
from ezpz_nb.inspection.function_locals import Locals
from ezpz_nb.protocol.events import Finished, Raised
from ezpz_nb.protocol.requests import Run
from ezpz_nb.recovery.survey import Surveyor


def _profiler_for(request: Run, variables: dict[str, Any]) -> Any:
    if request.profile == "memory":
        from ezpz_nb.profile.memory_recorder import MemoryRecorder

        return MemoryRecorder(variables, stacks.main_frames, stacks.describe_code)
    if request.profile:
        from ezpz_nb.profile.cell import CellProfiler

        return CellProfiler(request.profile, Path(request.traces))
    return None


class CellRunner:
    def __init__(
        self,
        shell: ZMQRankShell,
        outbox: Outbox,
        groups: Groups,
        queue: DeviceQueue,
        surveyor: Surveyor,
        is_held: Callable[[], bool],
    ) -> None:
        self.failed_cell = FailedCell(shell, groups)
        self.cut_off = CutOffCells(shell, self.failed_cell.reason_to_free)
        self.resumer = Resumer(shell, self.cut_off)
        self._shell = shell
        self._outbox = outbox
        self._groups = groups
        self._queue = queue
        self._surveyor = surveyor
        self._is_held = is_held
        self._open_bars = OpenBars()

    def run(self, request: Run) -> Finished:
        cell = request.cell
        self._begin_bars(request)
        self.cut_off.begin_cell(request)
        self.resumer.begin_cell(request)
        self.failed_cell.before_cell(request.source)
        counts_before = self._groups.counts()
        grad_enabled = torch.is_grad_enabled()
        profiler = None
        error = None
        self._queue.begin()
        self._surveyor.begin_cell(cell, request.awaits_repair)
        try:
            profiler = _profiler_for(request, self._shell.user_ns)
            with contextlib.ExitStack() as stack:
                if profiler:
                    stack.enter_context(profiler)
                error = self._execute(request)
                if error is not None:
                    self._announce(cell, error)
                    if request.profile == "memory":
                        failures.hide_tracking(error)
                error = self._wait_for_device(cell, error)
                if profiler and error is None:
                    profiler.wait_for_kernels()
        except Exception as trouble:  # the profiler failed, or this torch cannot search for a NaN
            error = error or trouble
            profiler = None
        if error is not None and is_stop(error):  # Stop may have interrupted the exit from no_grad()
            torch.set_grad_enabled(grad_enabled)
        self._open_bars.end_cell(has_failed=error is not None)
        # This comes before anything that the cell held is freed.
        memory = "" if error is None else out_of_memory.explain(error, self._shell, self._kept_locals)
        updated = self._surveyor.end_cell(raised=error is not None and failures.kind_of(error) == "error")
        self.failed_cell.after_cell(error)
        self.cut_off.end_cell(error)
        return Finished(
            cell,
            failure=failures.describe_failure(error, self._shell, memory) if error is not None else None,
            active=self._groups.counts() != counts_before or updated,
            lost_device=error is not None and self._queue.is_lost(),
            has_group=torch.distributed.is_initialized(),
            receipt=metrics.end(),
            profile=profiler.report() if profiler else None,
            has_looped=self.cut_off.has_looped,
        )

    def _begin_bars(self, request: Run) -> None:
        self._open_bars.begin_cell(request.run)
        point = self.cut_off.find(request.run).point if request.goes_on else None
        if point and not point.trainer:  # a trainer makes new bars as it goes on
            self._open_bars.show_again()

    def _execute(self, request: Run) -> BaseException | None:
        execute = partial(self._shell.execute, request.source, request.number)
        if not request.find_nan:
            return execute()
        from ezpz_nb.engine.execution import nan_search

        return nan_search.search(execute, self._shell.user_ns, self._is_held)

    def _kept_locals(self) -> list[Locals]:
        for_debugger = stacks.locals_by_function(self.failed_cell.frames())
        return [*(each.locals_by_function() for each in self.cut_off.cells), for_debugger]

    def _wait_for_device(self, cell: int, error: BaseException | None) -> BaseException | None:
        """Wait for the queued collectives. Return the cell's error, or else any that the wait raised."""
        try:
            self._queue.settle()
        except RuntimeError as trouble:
            if error is None:
                self._announce(cell, trouble)
                return trouble
        return error

    def _announce(self, cell: int, error: BaseException) -> None:
        """Tell the kernel of the error at once, so that it can free the ranks that wait for this one."""
        message = failures.message_of(error).partition("\n")[0][:200]
        summary = f"{type(error).__name__}: {message}" if failures.kind_of(error) == "error" else ""
        self._outbox.send(Raised(cell, summary))
