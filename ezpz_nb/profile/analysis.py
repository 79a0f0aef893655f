"""Compares the ranks' reports, to find the rank that the others wait for.

The rank that comes last to a collective finds its peers there, so its time inside is the transfer
alone. Whatever more another rank spends in collectives is waiting.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ezpz_nb.protocol.profile import NO_KERNELS, Report, was_cut_short
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.views.profiles import RankTime
from ezpz_nb.views.text import format_seconds

# Less waiting than either of these is ordinary jitter.
_NOTABLE_SHARE = 0.1
_NOTABLE_SECONDS = 0.005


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
    if any(NO_KERNELS in report["notes"] for report in reports.values()):
        # A host that waits for its own slow device looks the same as one that waits for a peer.
        return Comparison(times, None, "This profile cannot tell whether a rank holds the others up.")
    slowest = min(times, key=lambda time: time.waiting)
    others = [time for time in times if time is not slowest]
    typical_wait = float(np.median([time.waiting for time in others]))
    extra_wait = typical_wait - slowest.waiting
    if extra_wait < max(_NOTABLE_SHARE * slowest.seconds, _NOTABLE_SECONDS):
        return Comparison(times, None, _verdict_without_slowest(times))

    waiter = f"rank {others[0].rank}" if len(others) == 1 else "a typical other rank"
    verdict = (
        f"rank {slowest.rank} is the slowest: {waiter} waits {format_seconds(extra_wait)} for it, "
        f"{extra_wait / slowest.seconds:.0%} of the time."
    )
    if reports[slowest.rank]["kind"] == "torch":
        extra_compute = slowest.compute - np.median([time.compute for time in others])
        if extra_compute > extra_wait / 2:
            verdict += " Its extra time is in torch's operators: look for more work, or a slower device."
        else:
            verdict += (
                " Its extra time is outside torch's operators: look at data loading, Python code and I/O."
            )
    almost_as_slow = [time.rank for time in others if time.waiting - slowest.waiting < extra_wait / 4]
    if almost_as_slow:
        verdict += f" Almost as slow: {_name_or_count(almost_as_slow)}."
    return Comparison(times, slowest.rank, verdict)


def waits_in_backward(reports: Mapping[int, Report]) -> dict[int, float]:
    """If backward() ran collectives, a rank's time there beyond the quickest rank's is taken for waiting."""
    if not any(report["synced"] for report in reports.values()):
        return dict.fromkeys(reports, 0.0)
    least = min(report["backward"] for report in reports.values())
    return {rank: report["backward"] - least for rank, report in reports.items()}


def _name_or_count(ranks: list[int]) -> str:
    named = name_ranks(ranks)
    return named if len(named) <= 60 else f"{len(ranks)} ranks"


def _verdict_without_slowest(times: list[RankTime]) -> str:
    verdict = "No single rank holds the others up."
    least = min(time.waiting for time in times)
    idle = [time.rank for time in times if time.waiting - least > max(0.25 * time.seconds, _NOTABLE_SECONDS)]
    if idle:
        verdict += f" Waiting for the rest: {_name_or_count(idle)}."
    return verdict


def _split_time(reports: Mapping[int, Report]) -> list[RankTime]:
    """Divide up the window of time that all ranks recorded. A rank that ended early waits from then on."""
    ranks = sorted(reports)
    starts = np.array([reports[rank]["start"] for rank in ranks])
    recorded = np.array([reports[rank]["recorded"] for rank in ranks])
    was_cut = np.array([was_cut_short(reports[rank]) for rank in ranks])
    # The window begins when the last rank started, and ends with the first recording that was cut short.
    skipped = starts.max() - starts
    if (skipped > recorded / 2).any():  # the hosts' clocks disagree, or the ranks did not run together
        skipped = np.zeros_like(skipped)
    remaining = recorded - skipped
    window = float(remaining[was_cut].min() if was_cut.any() else remaining.max())

    def seconds_in_window(field: Literal["compute", "collectives"]) -> np.ndarray:
        totals = []
        for rank, begin, length in zip(ranks, skipped, recorded):
            cumulative = reports[rank][field]
            sample_times = np.linspace(0, length, len(cumulative))
            first, last = np.interp([begin, begin + window], sample_times, cumulative)
            totals.append(max(0.0, last - first))
        return np.array(totals)

    compute = seconds_in_window("compute")
    collectives = seconds_in_window("collectives")
    communication = float(collectives.min())
    waits = waits_in_backward(reports)
    wait_in_backward = np.minimum([waits[rank] for rank in ranks], compute)
    compute -= wait_in_backward
    wait_after_end = np.maximum(window - remaining, 0)
    waiting = collectives - communication + wait_in_backward + wait_after_end
    other = np.maximum(window - compute - communication - waiting, 0)
    return [
        RankTime(rank, window, float(compute[i]), float(other[i]), communication, float(waiting[i]))
        for i, rank in enumerate(ranks)
    ]
