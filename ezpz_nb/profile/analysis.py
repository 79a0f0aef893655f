"""Compares the ranks' reports, to say who holds the others up.

The rank that comes last to a collective finds its peers there, so its time inside is the transfer
alone. Whatever more another rank spends in collectives is waiting.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ezpz_nb.protocol.profile import Report
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.views.profiles import RankTime
from ezpz_nb.views.text import format_seconds

_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.1, 0.005  # less waiting than this is ordinary jitter


@dataclass(frozen=True)
class Comparison:
    """Where each rank's time went, and which rank the others wait for, if any."""

    ranks: list[RankTime]
    slowest: int | None
    verdict: str


def compare(reports: Mapping[int, Report]) -> Comparison:
    times = _split_time(reports)
    if len(times) == 1:
        return Comparison(times, None, "")
    suspect = min(times, key=lambda time: time.waiting)
    others = [time for time in times if time is not suspect]
    typical = float(np.median([time.waiting for time in others]))
    lead = typical - suspect.waiting
    if lead < max(_NOTABLE_SHARE * suspect.seconds, _NOTABLE_SECONDS):
        return Comparison(times, None, _without_culprit(times))
    cause = ""
    if reports[suspect.rank]["kind"] == "torch":
        in_operators = suspect.compute - np.median([time.compute for time in others])
        cause = (
            " Its extra time is in torch's operators: look for more work, or a slower device."
            if in_operators > lead / 2
            else " Its extra time is outside torch's operators: look at data loading, Python code and I/O."
        )
    close = [time.rank for time in others if time.waiting - suspect.waiting < lead / 4]
    verdict = (
        f"rank {suspect.rank} is the slowest: "
        f"{f'rank {others[0].rank} waits' if len(others) == 1 else 'a typical other rank waits'} "
        f"{format_seconds(lead)} for it, {lead / suspect.seconds:.0%} of the time.{cause}"
    )
    return Comparison(times, suspect.rank, verdict + (f" Almost as slow: {_some(close)}." if close else ""))


def waits_in_backward(reports: Mapping[int, Report]) -> dict[int, float]:
    """If the ranks met in backward(), a rank's time there beyond the quickest rank's is taken for waiting."""
    met = any(report["synced"] for report in reports.values())
    least = min(report["backward"] for report in reports.values())
    return {rank: report["backward"] - least if met else 0.0 for rank, report in reports.items()}


def _some(ranks: list[int]) -> str:
    named = name_ranks(ranks)
    return named if len(named) <= 60 else f"{len(ranks)} ranks"


def _without_culprit(times: list[RankTime]) -> str:
    least = min(time.waiting for time in times)
    idle = [time.rank for time in times if time.waiting - least > max(0.25 * time.seconds, _NOTABLE_SECONDS)]
    return "No single rank holds the others up." + (f" Waiting for the rest: {_some(idle)}." if idle else "")


def _split_time(reports: Mapping[int, Report]) -> list[RankTime]:
    """Over the stretch that all ranks recorded. A rank that ended early waits from then on."""
    ranks = sorted(reports)
    starts = np.array([reports[rank]["start"] for rank in ranks])
    recorded = np.array([reports[rank]["recorded"] for rank in ranks])
    was_cut = np.array([reports[rank]["seconds"] > reports[rank]["recorded"] for rank in ranks])
    skipped = starts.max() - starts
    if (skipped > recorded / 2).any():  # the hosts' clocks disagree, or the ranks did not run together
        skipped = np.zeros_like(skipped)
    left = recorded - skipped
    window = float(left[was_cut].min() if was_cut.any() else left.max())

    def spent(field: str) -> np.ndarray:
        totals = []
        for rank, begin, length in zip(ranks, skipped, recorded):
            line = reports[rank][field]  # type: ignore[literal-required]
            first, last = np.interp([begin, begin + window], np.linspace(0, length, len(line)), line)
            totals.append(max(0.0, last - first))
        return np.array(totals)

    compute, collectives = spent("compute"), spent("collectives")
    communication = float(collectives.min())
    in_backward = waits_in_backward(reports)
    hidden = np.minimum([in_backward[rank] for rank in ranks], compute)
    compute -= hidden
    waiting = collectives - communication + hidden + np.maximum(window - left, 0)
    other = np.maximum(window - compute - communication - waiting, 0)
    return [
        RankTime(rank, window, float(compute[at]), float(other[at]), communication, float(waiting[at]))
        for at, rank in enumerate(ranks)
    ]
