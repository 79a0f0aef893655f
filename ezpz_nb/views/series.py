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
    x1, x2 = x1 + curve["origin"], x2 + curve["origin"]
    middle, lined = (x1 + x2) / 2, ~np.isnan(y1)
    line = np.stack([np.stack([x1, x2], axis=1).ravel(), np.stack([y1, y2], axis=1).ravel()])
    line = line[:, np.stack([lined, lined & ((x1 != x2) | (y1 != y2))], axis=1).ravel()]
    smooth = np.stack([middle[lined], _smoothed(mean[lined], smoothing)]) if smoothing else None
    band = None
    if curve["ranks"] > 1 and len(middle):
        band = np.stack([middle.copy(), low, high])
        band[0, [0, -1]] = curve["origin"], x2[-1]
    return Series(line, smooth, band)


def _smoothed(values: np.ndarray, weight: float) -> list[float]:
    """An exponential average, corrected so that its start is not pulled towards zero."""
    total = norm = 0.0
    result = []
    for value in values.tolist():
        total, norm = weight * total + value, weight * norm + 1
        result.append(total / norm)
    return result


def sparkline(curve: CurveView, width: int = 24) -> str:
    values = read_series(curve).line[1]
    if not len(values):
        return ""
    means = np.array([part.mean() for part in np.array_split(values, min(width, len(values)))])
    levels = (means - means.min()) / (np.ptp(means) or 1)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * level)] for level in levels.tolist())


def by_metric(runs: Sequence[RunView]) -> dict[str, list[tuple[int, CurveView]]]:
    """One entry a panel: each run that has that metric, by its place in `runs`."""
    panels: dict[str, list[tuple[int, CurveView]]] = {}
    for index, run in enumerate(runs):
        for curve in run["curves"]:
            panels.setdefault(curve["key"], []).append((index, curve))
    return panels


def single_values(runs: Sequence[RunView]) -> list[str]:
    """The metrics that are a figure and no curve, such as a run's total time. None, if all are."""
    panels = by_metric(runs)
    single = [
        key
        for key, curves in panels.items()
        if all(curve["count"] == 1 and not curve["flag"] for _, curve in curves)
    ]
    return single if len(single) < len(panels) else []
