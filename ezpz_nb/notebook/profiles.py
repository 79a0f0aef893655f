"""The ranks' reports of a profiled cell, as the object that `%ezpz_profile` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ezpz_nb.profile.result import Profile


def make_profile(reports: dict[int, Any]) -> Profile:
    from ezpz_nb.profile.result import Profile  # NumPy loads only when a cell is profiled

    return Profile({int(rank): report for rank, report in reports.items() if report})
