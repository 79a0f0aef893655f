"""Compares one rank's work with that of the others, operator by operator.

Collectives are left out. What the slow rank spends on its work the others spend in them, so they
always differ, and are never the cause.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from ezpz_nb.profile.analysis import waits_in_backward
from ezpz_nb.protocol.profile import Report, was_cut_short
from ezpz_nb.views.profiles import Difference, RankTime

_UNNAMED = {"torch": "(outside operators)", "python": "(other functions)"}
_BACKWARD = "(backward pass)"


def differences(reports: Mapping[int, Report], times: Sequence[RankTime], rank: int) -> list[Difference]:
    """Compare `rank` with the median of the other ranks. What costs it the most extra time comes first."""
    if len(reports) == 1:
        return []
    waits = waits_in_backward(reports)
    work_by_rank = {time.rank: _work(reports[time.rank], time, waits[time.rank]) for time in times}
    own_work = work_by_rank.pop(rank)
    others_work: dict[str, list[float]] = {name: [] for name in own_work}
    for work in work_by_rank.values():
        for name, seconds in work.items():
            others_work.setdefault(name, []).append(seconds)
    calls_by_rank = _calls(reports)
    own_calls = calls_by_rank.pop(rank, {})
    rows = []
    for name, others_seconds in others_work.items():
        ranks_without_it = len(work_by_rank) - len(others_seconds)
        if name not in own_work and ranks_without_it > len(others_seconds):
            continue  # this rank's time and the median are both 0
        row = Difference(name, own_work.get(name, 0.0), median(others_seconds + [0.0] * ranks_without_it))
        others_calls = [calls.get(name, 0) for calls in calls_by_rank.values()]
        if name in own_calls or any(others_calls):
            row = replace(row, calls=own_calls.get(name, 0), others_calls=median(others_calls))
        rows.append(row)
    return sorted(rows, key=lambda row: -row.extra_seconds)


def _work(report: Report, time: RankTime, wait_in_backward: float) -> dict[str, float]:
    """Seconds by name, scaled to the window that all ranks recorded, as a longer recording has more."""
    seconds = dict(report["work"])
    if report["backward"]:
        seconds[_BACKWARD] = report["backward"] - wait_in_backward
    whole = report["recorded"] - report["collectives"][-1] - wait_in_backward
    seconds[_UNNAMED[report["kind"]]] = max(whole - sum(seconds.values()), 0.0)
    scale = min((time.compute + time.other) / whole, 1.0) if whole > 0 else 0.0
    return {name: spent * scale for name, spent in seconds.items()}


def _calls(reports: Mapping[int, Report]) -> dict[int, dict[str, int]]:
    """Calls by rank and name. Empty if a recording was cut short, as the counts then cover unequal times."""
    if any(map(was_cut_short, reports.values())):
        return {}
    calls = {}
    for rank, report in reports.items():
        calls[rank] = {op["name"]: op["calls"] for op in report["ops"] if op["calls"]}
    return calls
