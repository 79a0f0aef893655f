"""A profile of one block on one or more ranks."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.profile.analysis import compare
from ezpz_nb.profile.differences import differences
from ezpz_nb.profile.memory_result import MemoryProfile
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.profile import Operator, Report
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.views import profile_html, profiles

if TYPE_CHECKING:
    import pandas as pd

_MAX_NOTES = 4


def profile_of(reports: Mapping[int, Any]) -> Profile | MemoryProfile:
    is_of_memory = any(report["kind"] == "memory" for report in reports.values())
    return MemoryProfile(reports) if is_of_memory else Profile(reports)


class Profile:
    """`ops` and `tree` are those of `rank`, the lowest that was profiled. `slowest` is a rank, or None.

    It displays the slowest rank's operators, or those of `rank` if no rank is the slowest.
    """

    _chosen = False  # whether `for_rank` set `rank`

    def __init__(self, reports: Mapping[int, Report]) -> None:
        if not reports:
            raise UsageError("No rank gave a profile: run the cell again with --profile.")
        self._reports = dict(sorted(reports.items()))
        self._comparison = compare(self._reports)
        self.rank = min(reports)
        self.kind = reports[self.rank]["kind"]
        self.tree = reports[self.rank]["tree"]
        self.slowest = self._comparison.slowest
        self.trace_paths = [Path(path) for report in self._reports.values() for path in report["traces"]]

    @property
    def ops(self) -> pd.DataFrame:
        """One row an operator (or a Python function), the most expensive first."""
        return self.ops_of(self.rank)

    def ops_of(self, rank: int) -> pd.DataFrame:
        """`ops` for another rank."""
        import pandas as pd

        self._check(rank)
        columns = ["name", "self_seconds", "total_seconds"]
        if self.kind == "torch":
            columns = list(Operator.__annotations__)
        return pd.DataFrame(self._reports[rank]["ops"], columns=columns)

    def differences_of(self, rank: int) -> pd.DataFrame:
        """A rank's time by operator, without collectives, against the median of the other ranks."""
        import pandas as pd

        self._check(rank)
        columns = ["name", "seconds", "others_seconds", "extra_seconds"]
        if self.kind == "torch":
            columns += ["calls", "others_calls"]
        rows = differences(self._reports, self._comparison.ranks, rank)
        return pd.DataFrame([[getattr(row, column) for column in columns] for row in rows], columns=columns)

    def for_rank(self, rank: int) -> Profile:
        """The same profile, which shows this rank and has its `ops` and `tree`."""
        self._check(rank)
        other = copy.copy(self)
        other.rank = rank
        other.tree = self._reports[rank]["tree"]
        other._chosen = True
        return other

    @property
    def ranks(self) -> pd.DataFrame:
        """One row a rank: `seconds`, and its parts `compute`, `other`, `communication` and `waiting`."""
        import pandas as pd

        return pd.DataFrame([asdict(time) for time in self._comparison.ranks])

    def __repr__(self) -> str:
        return profiles.as_text(self._view())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        view = self._view()
        return {"text/plain": profiles.as_text(view), "text/html": profile_html.as_html(view)}

    def _check(self, rank: int) -> None:
        if rank not in self._reports:
            raise UsageError(f"Rank {rank!r} was not profiled: choose from {name_ranks(self._reports)}.")

    def _view(self) -> profiles.ProfileView:
        comparison = self._comparison
        compared_rank = self.rank if self._chosen else self.slowest
        if compared_rank is None:
            shown_rank = self.rank
            rows = []
        else:
            shown_rank = compared_rank
            rows = differences(self._reports, comparison.ranks, compared_rank)
        return profiles.ProfileView(
            self._reports,
            shown_rank,
            comparison.ranks,
            comparison.slowest,
            comparison.verdict,
            rows,
            self._notes(),
        )

    def _notes(self) -> list[str]:
        from_ranks = [note for report in self._reports.values() for note in report["notes"]]
        notes = list(dict.fromkeys(from_ranks))[:_MAX_NOTES]
        if self.kind == "python" and len(self._reports) > 1:
            notes.append("Communication inside backward() counts as compute here; the torch profile sees it.")
        if self.trace_paths:
            folder = self.trace_paths[0].parent
            if folder.is_relative_to(Path.cwd()):
                folder = folder.relative_to(Path.cwd())
            notes.append(f"Traces for Perfetto: {folder}")
        return notes
