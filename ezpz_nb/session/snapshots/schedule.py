"""When to save, given what saving has cost so far. All times are in seconds."""

from __future__ import annotations

import math
from dataclasses import dataclass

EARLIEST_SAVE = 8.0  # after training has begun, if the state is small
_MOST_LOST = 290.0  # by a death. Five minutes, less the time that it takes to hold the ranks.
_MOST_LOST_SAVES = 20  # the same in durations of a save, if that is more
_STALLS_BETWEEN_SAVES = 60  # so that training waits for under 2% of its time
_DURATIONS_BETWEEN_SAVES = 4  # so that the disk is mostly free for others
_LEAST_TIME_BETWEEN_DEATHS = 60.0
_LEAST_MARGIN = 120.0  # a step may take a minute, and a scheduler may end a job early
# Until a save has been measured:
_COPIED_BYTES_A_SECOND = 2e9
_WRITTEN_BYTES_A_SECOND = 100e6  # by one rank, to a busy shared file system


@dataclass(frozen=True)
class Cost:
    stall: float  # for which training waits
    duration: float  # until the snapshot is on the disk

    @classmethod
    def guess(cls, size: int) -> Cost:
        """`size` is the bytes of the largest rank. Replicas are stored once, and shards side by side."""
        return cls(size / _COPIED_BYTES_A_SECOND, size / _WRITTEN_BYTES_A_SECOND)


def first_delay(cost: Cost) -> float:
    return min(max(EARLIEST_SAVE, _STALLS_BETWEEN_SAVES * cost.stall), _MOST_LOST)


def shortest_interval(cost: Cost) -> float:
    """If a save is nearly all stall, the limit on what a death costs comes before that on saving's share."""
    wanted = max(_STALLS_BETWEEN_SAVES * cost.stall, _DURATIONS_BETWEEN_SAVES * cost.duration)
    return min(wanted, max(_MOST_LOST, _MOST_LOST_SAVES * cost.duration) - cost.duration)


def interval(cost: Cost, time_without_death: float | None) -> float:
    """`time_without_death` is None for ranks that are not expected to die."""
    usual = _MOST_LOST - cost.duration
    if time_without_death is not None:
        # This is Young's formula, which makes the sum of the stalls and of the repeated work smallest.
        between_deaths = max(_LEAST_TIME_BETWEEN_DEATHS, time_without_death)
        usual = min(usual, math.sqrt(2 * cost.stall * between_deaths))
    return max(usual, shortest_interval(cost))


def margin(cost: Cost, is_measured: bool) -> float:
    """How long before the job's end to save."""
    return _LEAST_MARGIN + cost.duration * (3 if is_measured else 1)
