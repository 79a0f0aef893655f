"""What rank 0 tells the kernel about the runs of a cell.

Each `DashboardData` is complete and of bounded size, so the kernel may drop any but the latest.
"""

from __future__ import annotations

from typing import TypedDict

MAX_PANELS = 24

# The columns of `CurveView.points`. A row stands for a range of steps. It has the line's minimum and maximum
# in the order in which they were logged, the line's mean, and the least and greatest value of any rank.
POINT_COLUMNS = ("x1", "y1", "x2", "y2", "mean", "low", "high")


class Flag(TypedDict):
    """The first step at which a metric was NaN or infinite. It does not tell on which rank that began."""

    value: str  # the value that `rank` logged
    step: int
    x: int  # where that step is drawn
    rank: int  # the lowest rank that logged such a value at that step
    count: int  # how many such values there are, over all steps and ranks
    values: str  # the kinds of value at that step, such as "NaN or inf"
    logged_by: str  # such as "ranks 0,2-3", shortened if there are many ranks


class CurveView(TypedDict):
    """One metric of one run, ready to draw: a line for one rank, inside a band that covers all ranks."""

    key: str
    rank: int  # whose line is drawn: the lowest rank that logged this metric
    ranks: int  # how many ranks logged it
    step: int
    count: int  # how many values the line has
    shifts: list[list[int]]  # pairs [start, shift]: from x = start on, a point's step is x - shift
    latest: str  # the line's latest value
    spread: str  # mean and standard deviation over the ranks, at one step
    flag: Flag | None
    origin: int  # add to x1 and x2, which would lose whole steps as large float32 numbers
    points: str  # base64 of little-endian float32 rows


class RunFile(TypedDict):
    id: str
    name: str
    path: str  # empty until there is a file
    problem: str  # why the file lacks rows; empty if it has all


class RunView(RunFile):
    step: int
    x: int  # where that step is drawn
    rate: float | None  # steps a second
    curves: list[CurveView]
    hidden: int  # how many metrics have no panel
    flagged: bool  # whether any metric has a flag, with a panel or without
    notes: list[str]


class DashboardData(TypedDict):
    runs: list[RunView]
