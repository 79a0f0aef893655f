"""A curve's points, made ready to draw. The browser's copy of this logic is in dashboard.js."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ezpz_nb.protocol.metrics import POINT_COLUMNS, CurveView, RunView


@dataclass(frozen=True)
class Series:
    """Each field has two rows, x and y, except `band`, which has x, low and high."""

    line: np.ndarray
    smooth: np.ndarray | None
    band: np.ndarray | None


def read_series(curve: CurveView, smoothing: float = 0.0) -> Series:
    points = np.frombuffer(base64.b64decode(curve["points"]), "<f4").reshape(-1, len(POINT_COLUMNS))
    x1, y1, x2, y2, mean, low, high = points.astype(np.float64).T
    x1 = x1 + curve["origin"]
    x2 = x2 + curve["origin"]
    middle = (x1 + x2) / 2
    # Each row of points adds none, one or two points to the line.
    has_first = ~np.isnan(y1)
    has_second = has_first & ((x1 != x2) | (y1 != y2))
    line = np.stack([_interleave(x1, x2), _interleave(y1, y2)])[:, _interleave(has_first, has_second)]
    smooth = None
    if smoothing:
        smooth = np.stack([middle[has_first], _smoothed(mean[has_first], smoothing)])
    band = None
    if curve["ranks"] > 1 and len(middle):
        band = np.stack([middle, low, high])
        # The band reaches both ends of the line.
        band[0, 0] = curve["origin"]
        band[0, -1] = x2[-1]
    return Series(line, smooth, band)


def _interleave(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack([first, second], axis=1).ravel()


def _smoothed(values: np.ndarray, weight: float) -> list[float]:
    """An exponential average, corrected so that its start is not pulled towards zero."""
    total = 0.0
    norm = 0.0
    result = []
    for value in values.tolist():
        total = weight * total + value
        norm = weight * norm + 1
        result.append(total / norm)
    return result


def sparkline(curve: CurveView, width: int = 24) -> str:
    values = read_series(curve).line[1]
    if not len(values):
        return ""
    means = np.array([part.mean() for part in np.array_split(values, min(width, len(values)))])
    heights = (means - means.min()) / (np.ptp(means) or 1)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * height)] for height in heights.tolist())


def by_metric(runs: Sequence[RunView]) -> dict[str, list[tuple[int, CurveView]]]:
    """By metric, the curve of each run that has it, with that run's index in `runs`."""
    panels: dict[str, list[tuple[int, CurveView]]] = {}
    for index, run in enumerate(runs):
        for curve in run["curves"]:
            panels.setdefault(curve["key"], []).append((index, curve))
    return panels


def single_values(runs: Sequence[RunView]) -> list[str]:
    """The metrics that have one value, such as a run's total time, and are shown as a number.

    If all metrics have one value, none is returned, so that the dashboard still has panels.
    """
    panels = by_metric(runs)
    single = [
        key
        for key, curves in panels.items()
        if all(curve["count"] == 1 and not curve["flag"] for _, curve in curves)
    ]
    return single if len(single) < len(panels) else []
