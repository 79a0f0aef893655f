"""`%%distributed --profile memory`, on one rank."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from types import CodeType
from typing import Any

import torch

from ezpz_nb import dist
from ezpz_nb.compat import dispatch
from ezpz_nb.compat.abilities import PROFILE_MEMORY, torch_name, torch_version
from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device
from ezpz_nb.profile.tensors import census
from ezpz_nb.profile.tensors.kinds import OPTIMIZER_STATE, no_bytes
from ezpz_nb.profile.tensors.ledger import BEFORE, Ledger
from ezpz_nb.profile.tensors.sites import Line, MainFrames
from ezpz_nb.profile.tensors.tracker import Tracker
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.profile import NO_MODULE, MemoryReport, MemoryRow
from ezpz_nb.views.text import format_bytes

_MOST_LINES = 100
_MOST_MODULES = 2000
_NOTABLE_SHARE = 0.1  # another device is mentioned if its peak is at least this share of the reported one


class MemoryRecorder:
    """It has the methods of a CellProfiler. `describe_line` takes code and the number of a line."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        main_frames: MainFrames,
        describe_line: Callable[[CodeType, int], str],
    ) -> None:
        PROFILE_MEMORY.require()
        if torch_version() < (2, 6):
            raise UsageError(f"--profile memory needs torch 2.6 or later, and the ranks have {torch_name()}.")
        self._describe_line = describe_line
        self._tracker = Tracker(main_frames, variables)
        self._device = own_device()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> MemoryRecorder:
        self._tracker.ledger_of(self._device)
        if census.allocator_count(self._device) is not None:
            accelerator.memory_function(self._device, "reset_peak_memory_stats")(self._device)
        self._cleanup.enter_context(self._tracker.tracking())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait_for_kernels(self) -> None:
        """Memory is allocated as a kernel is queued, so there is nothing to wait for."""

    def report(self) -> MemoryReport:
        tracker = self._tracker
        device = self._device_to_report()
        ledger = tracker.ledgers[device]
        return MemoryReport(
            kind="memory",
            rank=dist.get_rank(),
            device=str(device),
            seconds=tracker.seconds,
            start=sum(ledger.start.with_untracked()),
            end=sum(ledger.now()),
            peak=ledger.peak.with_untracked(),
            peak_seconds=ledger.peak_seconds,
            peak_line="" if ledger.peak_site is BEFORE else self._describe(ledger.peak_site.line),
            peak_module=ledger.peak_site.module,
            allocator_peak=census.allocator_count(device, "max_memory_allocated")
            if device == self._device
            else None,
            lines=self._lines(ledger),
            modules=_modules(ledger),
            timeline=ledger.timeline(tracker.seconds),
            period=ledger.period,
            notes=self._notes(device),
        )

    def _device_to_report(self) -> torch.device:
        """The rank's own, unless the cell allocated only on others."""
        ledgers = self._tracker.ledgers
        used = [device for device, ledger in ledgers.items() if set(ledger.most_by_line) - {None}]
        if not used or self._device in used:
            return self._device
        return max(used, key=lambda device: sum(ledgers[device].peak.sizes))

    def _describe(self, line: Hashable) -> str:
        if not isinstance(line, Line):
            return "(before this cell)"
        code = self._tracker.sites.code_of.get(line)
        return self._describe_line(code, line.number) if code else "(outside your code)"

    def _lines(self, ledger: Ledger) -> list[MemoryRow]:
        at_peak: dict[Hashable, list[int]] = defaultdict(no_bytes)
        for block in ledger.blocks_at_peak():
            at_peak[block.site.line][block.kind] += block.size
        rows = [
            MemoryRow(name=self._describe(line), at_peak=at_peak[line], most=most)
            for line, most in ledger.most_by_line.items()
        ]
        rows.sort(key=lambda row: (-sum(row["at_peak"]), -row["most"]))
        return _shortened(rows, _MOST_LINES, "(other lines)")

    def _notes(self, reported: torch.device) -> list[str]:
        peaks = {device: sum(ledger.peak.sizes) for device, ledger in self._tracker.ledgers.items()}
        threshold = _NOTABLE_SHARE * peaks.pop(reported)
        notes = [
            f"Its tensors on {device} peaked at {format_bytes(peak)}, and are not counted here."
            for device, peak in peaks.items()
            if peak > threshold
        ]
        if not dispatch.can_keep_compiled():
            notes.append(f"On {torch_name()}, any compiled code ran eagerly under this profile.")
        return notes


def _modules(ledger: Ledger) -> list[MemoryRow]:
    """Training state counts for the module that owns it, and the rest for the one that allocated it."""
    at_peak: dict[str, list[int]] = defaultdict(no_bytes)
    for block in ledger.blocks_at_peak():
        owner = block.owner if block.kind <= OPTIMIZER_STATE else ""
        if block.size:
            at_peak[owner or block.site.module or NO_MODULE][block.kind] += block.size
    rows = [MemoryRow(name=name, at_peak=sizes, most=0) for name, sizes in at_peak.items()]
    rows.sort(key=lambda row: (-sum(row["at_peak"]), row["name"]))
    return _shortened(rows, _MOST_MODULES, "(other modules)")


def _shortened(rows: list[MemoryRow], count: int, name_of_rest: str) -> list[MemoryRow]:
    if len(rows) <= count:
        return rows
    rest = [sum(sizes) for sizes in zip(*(row["at_peak"] for row in rows[count:]))]
    return [*rows[:count], MemoryRow(name=name_of_rest, at_peak=rest, most=0)]
