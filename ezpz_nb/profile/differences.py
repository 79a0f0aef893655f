"""Sets one rank's work against that of the others, operator by operator.

Collectives are left out. What the slow rank spends on its work the others spend in them, so they
always differ, and are never the cause.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median

from ezpz_nb.profile.analysis import waits_in_backward
from ezpz_nb.protocol.profile import Report
from ezpz_nb.views.profiles import Difference, RankTime

_UNNAMED = {"torch": "(outside operators)", "python": "(other functions)"}
_BACKWARD = "(backward pass)"


def differences(reports: Mapping[int, Report], times: Sequence[RankTime], rank: int) -> list[Difference]:
    """Against the median of the other ranks, with what costs `rank` most extra time first."""
    if len(reports) == 1:
        return []
    waits = waits_in_backward(reports)
    work = {time.rank: _work(reports[time.rank], time, waits[time.rank]) for time in times}
    own = work.pop(rank)
    others: dict[str, list[float]] = {name: [] for name in own}
    for seconds in work.values():
        for name, spent in seconds.items():
            others.setdefault(name, []).append(spent)
    calls = _calls(reports)
    own_calls = calls.pop(rank, {})
    rows = []
    for name, spent_by_rank in others.items():
        absent = len(work) - len(spent_by_rank)
        if name not in own and absent > len(spent_by_rank):
            continue  # the median is 0 too
        counts = [each.get(name, 0) for each in calls.values()]
        counted = (
            (own_calls.get(name, 0), median(counts)) if name in own_calls or any(counts) else (None, None)
        )
        rows.append(Difference(name, own.get(name, 0.0), median([0.0] * absent + spent_by_rank), *counted))
    return sorted(rows, key=lambda row: -row.extra_seconds)


def _work(report: Report, time: RankTime, wait_in_backward: float) -> dict[str, float]:
    """Scaled to the stretch that all ranks recorded, since a longer recording holds more of everything."""
    seconds = dict(report["work"])
    if report["backward"]:
        seconds[_BACKWARD] = report["backward"] - wait_in_backward
    whole = report["recorded"] - report["collectives"][-1] - wait_in_backward
    seconds[_UNNAMED[report["kind"]]] = max(whole - sum(seconds.values()), 0.0)
    scale = min((time.compute + time.other) / whole, 1.0) if whole > 0 else 0.0
    return {name: spent * scale for name, spent in seconds.items()}


def _calls(reports: Mapping[int, Report]) -> dict[int, dict[str, int]]:
    """Nothing if a recording was cut short, since the counts are then of different stretches."""
    if any(report["recorded"] < report["seconds"] for report in reports.values()):
        return {}
    return {
        rank: {op["name"]: op["calls"] for op in report["ops"] if op["calls"]}
        for rank, report in reports.items()
    }
