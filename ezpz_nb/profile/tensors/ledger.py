"""Adds up one device's storages as they come and go, and remembers the peak and a timeline.

What a storage is for is often learnt late: a tensor becomes a gradient or an optimizer's state only after it
was made. So the peak is kept as a set of blocks and not as sums, and a change of kind corrects the timeline.
The ledger's own memory grows with the number of live storages, and not with time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ezpz_nb.profile.tensors.kinds import UNTRACKED, no_bytes

MOST_PERIODS = 240  # when the timeline is full, its periods are merged in pairs
_FIRST_PERIOD = 1e-4  # seconds


class Site(NamedTuple):
    """Where a storage was allocated."""

    line: Hashable  # None if that was before the recording
    module: str


BEFORE = Site(None, "")


@dataclass(eq=False)
class Block:
    size: int
    kind: int
    site: Site
    born: int = 0  # the number of the change that added it
    owner: str = ""  # the module whose parameter, gradient or optimizer state it is


@dataclass(eq=False)
class Sample:
    change: int
    sizes: list[int]  # by kind
    allocated: int | None = None  # the allocator's own count

    def with_untracked(self) -> list[int]:
        sizes = list(self.sizes)
        sizes[UNTRACKED] = max(0, (self.allocated or 0) - sum(sizes))
        return sizes


@dataclass
class _Period:
    highest: Sample
    last: Sample


class Ledger:
    def __init__(self, read_allocator: Callable[[], int | None]) -> None:
        self.period = _FIRST_PERIOD
        self.start = self.peak = Sample(0, no_bytes())
        self.peak_seconds = 0.0
        self.peak_site = BEFORE
        self.most_by_line: dict[Hashable, int] = {}
        self._read_allocator = read_allocator
        self._changes = 0
        self._sizes = no_bytes()
        self._by_line: dict[Hashable, int] = {}
        self._live: set[Block] = set()
        self._freed_since_peak: list[Block] = []  # only those that were alive at the peak
        self._periods = {0: _Period(self.start, self.start)}  # by their number; quiet ones are left out

    def begin(self) -> None:
        """Call this when the blocks that exist already have been added."""
        self.start.allocated = self._read_allocator()

    def add(self, block: Block) -> None:
        self._changes += 1
        block.born = self._changes
        self._count(block)

    def add_old(self, block: Block) -> None:
        """Add a block that has existed since before the recording."""
        self._count(block)
        for sample in self._samples_since(0):
            sample.sizes[block.kind] += block.size

    def remove(self, block: Block) -> None:
        if block not in self._live:  # Stop came just as it was being added
            return
        self._changes += 1
        self._live.remove(block)
        self._sizes[block.kind] -= block.size
        self._by_line[block.site.line] -= block.size
        if block.born <= self.peak.change:
            self._freed_since_peak.append(block)

    def change_kind(self, block: Block, kind: int) -> None:
        """The block must be alive. It counts as this kind for all of its life."""
        for sizes in (self._sizes, *(sample.sizes for sample in self._samples_since(block.born))):
            sizes[block.kind] -= block.size
            sizes[kind] += block.size
        block.kind = kind

    def sample(self, seconds: float, site: Site) -> None:
        """Note the present state, which the code at `site` has brought about."""
        while seconds >= self.period * MOST_PERIODS:
            self._merge_periods()
        number = int(seconds / self.period)
        sample = Sample(self._changes, list(self._sizes))
        total = sum(sample.sizes)
        period = self._periods.get(number)
        if period is None:
            period = self._periods[number] = _Period(sample, sample)
        period.last = sample
        if total > sum(period.highest.sizes):
            period.highest = sample
        if period.highest is sample:  # asking the allocator takes longer than most operators do
            sample.allocated = self._read_allocator()
        if total > sum(self.peak.sizes):
            self.peak, self.peak_seconds, self.peak_site = sample, seconds, site
            self._freed_since_peak.clear()

    def end(self, seconds: float) -> None:
        """Take the last sample. Some small tensors that turn up only now do not move the peak to the end."""
        peak, peak_seconds, peak_site = self.peak, self.peak_seconds, self.peak_site
        self.sample(seconds, BEFORE)
        if sum(self.peak.sizes) < 1.01 * sum(peak.sizes):
            self.peak_seconds, self.peak_site = peak_seconds, peak_site

    def now(self) -> list[int]:
        return Sample(self._changes, self._sizes, self._read_allocator()).with_untracked()

    def blocks_at_peak(self) -> list[Block]:
        return [block for block in self._live if block.born <= self.peak.change] + self._freed_since_peak

    def timeline(self, seconds: float) -> list[list[int]]:
        """The most in each period, by kind. `end` must have been called at `seconds`."""
        rows = []
        level = self.start.with_untracked()
        for number in range(int(seconds / self.period) + 1):
            if period := self._periods.get(number):
                rows.append(period.highest.with_untracked())
                level = list(period.last.sizes)
                level[UNTRACKED] = rows[-1][UNTRACKED]
            else:
                rows.append(level)
        return rows

    def _count(self, block: Block) -> None:
        line = block.site.line
        held = self._by_line[line] = self._by_line.get(line, 0) + block.size
        self._sizes[block.kind] += block.size
        self._live.add(block)
        if held > self.most_by_line.get(line, 0):
            self.most_by_line[line] = held

    def _samples_since(self, change: int) -> Iterable[Sample]:
        samples = {self.start, self.peak}
        for period in reversed(self._periods.values()):
            if period.last.change < change:
                break
            samples.update((period.highest, period.last))
        return [sample for sample in samples if sample.change >= change]

    def _merge_periods(self) -> None:
        merged: dict[int, _Period] = {}
        for number, period in self._periods.items():
            both = merged.setdefault(number // 2, period)
            both.last = period.last
            if sum(period.highest.sizes) > sum(both.highest.sizes):
                both.highest = period.highest
        self._periods = merged
        self.period *= 2
