"""A profile of one cell's memory, on one or more ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.profile import MEMORY_KINDS, MemoryReport
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.views import memory, memory_html

if TYPE_CHECKING:
    import pandas as pd

_KIND_COLUMNS = [kind.replace(" ", "_") for kind in MEMORY_KINDS]


class MemoryProfile:
    """Sizes are in bytes. All but `ranks` is about `rank`, at first the one with the highest peak."""

    kind = "memory"

    def __init__(self, reports: Mapping[int, MemoryReport], rank: int | None = None) -> None:
        self._reports = dict(sorted(reports.items()))
        if rank is None:
            rank = max(self._reports, key=lambda each: sum(reports[each]["peak"]))
        if rank not in self._reports:
            raise UsageError(f"Rank {rank!r} was not profiled: choose from {name_ranks(self._reports)}.")
        self.rank = rank
        self._report = self._reports[rank]
        self.peak = sum(self._report["peak"])

    def for_rank(self, rank: int) -> MemoryProfile:
        """The same profile, which shows this rank."""
        return MemoryProfile(self._reports, rank)

    @property
    def ranks(self) -> pd.DataFrame:
        """One row a rank: its peak and the parts of that, and what it held at the start and at the end."""
        rest = ("start", "end", "allocator_peak", "device")
        rows = [
            [rank, sum(report["peak"]), *report["peak"], *(report[name] for name in rest)]  # type: ignore[literal-required]
            for rank, report in self._reports.items()
        ]
        return _frame(rows, ["rank", "peak", *_KIND_COLUMNS, *rest])

    @property
    def lines(self) -> pd.DataFrame:
        """One row a line: what it had allocated that was alive at the peak, and the most at any time."""
        rows = [
            [row["name"], sum(row["at_peak"]), *row["at_peak"], row["most"]] for row in self._report["lines"]
        ]
        return _frame(rows, ["line", "at_peak", *_KIND_COLUMNS, "most"])

    @property
    def modules(self) -> pd.DataFrame:
        """One row a module: its share of the peak, without that of the modules inside it."""
        rows = [[row["name"], sum(row["at_peak"]), *row["at_peak"]] for row in self._report["modules"]]
        return _frame(rows, ["module", "at_peak", *_KIND_COLUMNS])

    @property
    def timeline(self) -> pd.DataFrame:
        """One row for each of some equal periods: when it began, and the most that was held in it."""
        period = self._report["period"]
        rows = [
            [number * period, sum(sizes), *sizes] for number, sizes in enumerate(self._report["timeline"])
        ]
        return _frame(rows, ["seconds", "total", *_KIND_COLUMNS])

    def __repr__(self) -> str:
        return memory.as_text(memory.MemoryView(self._reports, self.rank))

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        view = memory.MemoryView(self._reports, self.rank)
        return {"text/plain": memory.as_text(view), "text/html": memory_html.as_html(view)}


def _frame(rows: Sequence[Sequence[Any]], columns: list[str]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=columns)
