"""Metrics as one self-contained SVG picture, for wherever no script runs.

It is shown through <img>, which passes every notebook sanitiser but inherits no theme. So it has no
background, and only colours that read on both white and black.
"""

from __future__ import annotations

import base64
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ezpz_nb.protocol.metrics import CurveView, RunView
from ezpz_nb.views.series import Series, by_metric, read_series
from ezpz_nb.views.text import COLOURS, describe_flag, escape_html, format_number

_GREY, RED = "#7c828c", "#e5484d"
_GAP, _LEFT, _TOP, _BOTTOM, _LINE = 22, 46, 38, 26, 13
_STYLE = (
    f"text{{font:11px system-ui,sans-serif;fill:{_GREY}}}"
    ".k{font-size:13px;font-weight:600}.e{text-anchor:end}.m{text-anchor:middle}"
    f".g{{stroke:{_GREY};opacity:.25}}.f{{fill:{RED}}}.b{{opacity:.22}}"
    ".l{fill:none;stroke-width:3;stroke-linejoin:round;stroke-linecap:round}"
)


def draw(runs: Sequence[RunView], log_scale: bool = False, smoothing: float = 0.0, wide: bool = False) -> str:
    panels = by_metric(runs)
    columns = max(1, 2 if len(panels) == 4 else min(len(panels), 3))
    width, height = (720, 300) if wide else {1: (620, 240), 2: (440, 220), 3: (290, 190)}[columns]
    parts = [
        f"<g transform='translate({place % columns * (width + _GAP)} {place // columns * height})'>"
        f"{_panel(key, curves, width, height, log_scale, smoothing, True)}</g>"
        for place, (key, curves) in enumerate(panels.items())
    ]
    across, down = columns * (width + _GAP) - _GAP + 12, math.ceil(len(panels) / columns) * height
    return picture(across, down, "".join(parts))


def draw_panel(
    key: str, curves: list[tuple[int, CurveView]], among: int, log_scale: bool, smoothing: float
) -> str:
    """One of `among` panels, small enough to be read in a narrow pane. Its caller tells of a flag."""
    width, height = (350, 230) if among <= 2 else (290, 190)
    return picture(width + 16, height, _panel(key, curves, width, height, log_scale, smoothing, False))


def picture(width: int, height: int, shapes: str) -> str:
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' "
        f"viewBox='0 0 {width} {height}'><style>{_STYLE}</style>{shapes}</svg>"
    )


def as_image(svg: str, description: str) -> str:
    source = base64.b64encode(svg.encode()).decode("ascii")
    return f'<img alt="{escape_html(description, 300)}" src="data:image/svg+xml;base64,{source}">'


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _panel(
    key: str,
    curves: list[tuple[int, CurveView]],
    width: int,
    height: int,
    log_scale: bool,
    smoothing: float,
    tell: bool,
) -> str:
    first_run, first = curves[0]
    parts = [
        f"<text class='k' y='14'>{escape_html(key, (width - 70) // 8)}</text>"
        f"<text class='k e' x='{width}' y='14' style='fill:{colour(first_run)}'>{first['latest']}</text>"
    ]
    flags = [curve["flag"] for _, curve in curves if curve["flag"]]
    notice = textwrap.wrap(describe_flag(flags[0]), width // 7) if flags and tell else []
    for place, line in enumerate(notice):
        parts.append(f"<text class='f' y='{28 + _LINE * place}'>{escape_html(line)}</text>")
    top = _TOP + _LINE * len(notice[1:])
    if first["spread"] and not notice:
        parts.append(f"<text class='e' x='{width}' y='28'>{first['ranks']} ranks: {first['spread']}</text>")
    series = [(index, read_series(curve, smoothing)) for index, curve in curves]
    drawn = [rows for _, each in series for rows in (each.line, each.band) if rows is not None and rows.size]
    if not drawn:
        return "".join(parts)
    marks = [curve["origin"] for _, curve in curves if curve["points"]] + [flag["x"] for flag in flags]
    xs = np.concatenate([marks, *(rows[0] for rows in drawn)])
    ys = np.concatenate([rows[1:].ravel() for rows in drawn])
    frame = _Frame(xs, ys, width, height, top, log_scale and bool((ys > 0).any()))
    parts.append(frame.axes())
    # Doubled coordinates keep half pixels without spending bytes on decimals.
    parts.append(f"<g transform='scale(.5)'>{''.join(frame.curve(*each) for each in reversed(series))}</g>")
    for flag in flags:
        at = f"M{frame.across(flag['x']):.0f} {top}V{height - _BOTTOM}"
        parts.append(f"<path d='{at}' stroke='{RED}' stroke-dasharray='3'/>")
    return "".join(parts)


def ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers between `low` and `high`."""
    rough = (high - low) / most
    unit = 10 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [stride * index for index in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _label(value: float, digits: int = 4) -> str:
    for power, unit in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if max(10**power, 1e4) <= abs(value) < 1e15:
            return f"{value / 10**power:.{digits}g}{unit}"
    return format_number(float(f"{value:.{digits}g}"), digits)


def _labels(values: list[float]) -> list[str]:
    """As short as they can be while they differ."""
    attempts = ([_label(value, digits) for value in values] for digits in range(4, 17))
    return next((labels for labels in attempts if len(set(labels)) == len(labels)), [""] * len(values))


class _Frame:
    """Maps data to one panel's pixels."""

    def __init__(
        self, xs: np.ndarray, ys: np.ndarray, width: int, height: int, top: int, log_scale: bool
    ) -> None:
        self.width, self.height, self.top, self.log_scale = width, height, top, log_scale
        self.left, self.right = (xs.min(), xs.max()) if np.ptp(xs) else (xs[0] - 1, xs[0] + 1)
        ys = np.log10(ys[ys > 0]) if log_scale else ys
        margin = 0.05 * (np.ptp(ys) or abs(ys[0]) or 10)
        self.low, self.high = ys.min() - margin, ys.max() + margin
        self.levels = self._levels()
        self.labels = _labels(self.levels)
        self.edge = max([_LEFT, *(5 + 7 * len(label) for label in self.labels)])  # cut off, a label would lie

    def across(self, x: Any) -> Any:
        return np.interp(x, [self.left, self.right], [self.edge, self.width])

    def down(self, y: Any) -> Any:
        y = np.log10(np.maximum(y, 1e-300)) if self.log_scale else y
        return np.interp(y, [self.low, self.high], [self.height - _BOTTOM, self.top])

    def _levels(self) -> list[float]:
        levels = ticks(self.low, self.high, 5)
        if self.log_scale and self.high - self.low >= 2:
            levels = [10.0**level for level in levels if level == round(level)]
        elif self.log_scale:
            decades = range(math.floor(self.low), math.ceil(self.high))
            levels = [factor * 10.0**decade for decade in decades for factor in (1, 2, 5)]
            levels = [level for level in levels if self.low <= math.log10(level) <= self.high]
            levels = levels if len(levels) > 2 else ticks(10**self.low, 10**self.high, 5)
        return levels

    def axes(self) -> str:
        grid = "".join(f"M{self.edge} {self.down(level):.0f}.5H{self.width}" for level in self.levels)
        text = [
            f"<text x='{self.edge - 5}' y='{self.down(level) + 4:.0f}'>{label}</text>"
            for level, label in zip(self.levels, self.labels)
        ]
        steps = [step for step in ticks(self.left, self.right, self.width // 60) if step == round(step)]
        under = [
            f"<text x='{self.across(step):.0f}' y='{self.height - _BOTTOM + 13}'>{label}</text>"
            for step, label in zip(steps, _labels(steps))
        ]
        return (
            f"<path class='g' d='{grid}'/><g class='e'>{''.join(text)}</g><g class='m'>{''.join(under)}</g>"
        )

    def curve(self, index: int, series: Series) -> str:
        ink, parts = colour(index), []
        if series.band is not None:
            x, low, high = series.band
            outline = self._path(np.concatenate([x, x[::-1]]), np.concatenate([low, high[::-1]]))
            parts.append(f"<path class='b' fill='{ink}' d='{outline}z'/>")
        if series.line.size:
            faint = " opacity='.3'" if series.smooth is not None else ""
            dot = " style='stroke-width:12'" if series.line.shape[1] == 1 else ""
            parts.append(f"<path class='l' stroke='{ink}'{faint}{dot} d='{self._path(*series.line)}'/>")
        if series.smooth is not None and series.smooth.size:
            parts.append(f"<path class='l' stroke='{ink}' d='{self._path(*series.smooth)}'/>")
        return "".join(parts)

    def _path(self, x: np.ndarray, y: np.ndarray) -> str:
        points = np.rint(2 * np.stack([self.across(x), self.down(y)], axis=1)).astype(int)
        moves = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
        return f"M{points[0, 0]} {points[0, 1]}l{moves or '0 0'}"
