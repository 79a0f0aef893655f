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
from ezpz_nb.views.text import COLOURS, GREY, RED, describe_flag, escape_html, format_number

# In pixels.
_GAP = 22  # between panels
_LEFT = 46
_TOP = 38
_BOTTOM = 26
_LINE_HEIGHT = 13
_PANEL_SIZES = {1: (620, 240), 2: (440, 220), 3: (290, 190)}  # by the number of columns
# The classes have one letter, because the picture is saved in the notebook: k is a title, e and m align text
# to its end and its middle, g is the grid, f a flag's notice, b a band and l a line.
_STYLE = (
    f"text{{font:11px system-ui,sans-serif;fill:{GREY}}}"
    ".k{font-size:13px;font-weight:600}.e{text-anchor:end}.m{text-anchor:middle}"
    f".g{{stroke:{GREY};opacity:.25}}.f{{fill:{RED}}}.b{{opacity:.22}}"
    ".l{fill:none;stroke-width:3;stroke-linejoin:round;stroke-linecap:round}"
)


def draw(runs: Sequence[RunView], log_scale: bool = False, smoothing: float = 0.0, wide: bool = False) -> str:
    """One picture with a panel for each metric."""
    panels = by_metric(runs)
    columns = 2 if len(panels) == 4 else max(1, min(len(panels), 3))
    width, height = (720, 300) if wide else _PANEL_SIZES[columns]
    parts = []
    for index, (key, curves) in enumerate(panels.items()):
        row, column = divmod(index, columns)
        panel = _panel(key, curves, width, height, log_scale, smoothing, with_notice=True)
        parts.append(f"<g transform='translate({column * (width + _GAP)} {row * height})'>{panel}</g>")
    total_width = columns * (width + _GAP) - _GAP + 12
    total_height = math.ceil(len(panels) / columns) * height
    return picture(total_width, total_height, "".join(parts))


def draw_panel(
    key: str, curves: list[tuple[int, CurveView]], among: int, log_scale: bool, smoothing: float
) -> str:
    """One of `among` panels, small enough for a narrow pane. The caller shows the notice of any flag."""
    width, height = (350, 230) if among <= 2 else (290, 190)
    panel = _panel(key, curves, width, height, log_scale, smoothing, with_notice=False)
    return picture(width + 16, height, panel)


def picture(width: int, height: int, shapes: str) -> str:
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' "
        f"viewBox='0 0 {width} {height}'><style>{_STYLE}</style>{shapes}</svg>"
    )


def as_image(svg: str, description: str) -> str:
    source = base64.b64encode(svg.encode()).decode("ascii")
    alt = escape_html(description, 300)
    return f'<img class="ezpz-picture" alt="{alt}" src="data:image/svg+xml;base64,{source}">'


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _panel(
    key: str,
    curves: list[tuple[int, CurveView]],
    width: int,
    height: int,
    log_scale: bool,
    smoothing: float,
    with_notice: bool,
) -> str:
    first_run, first = curves[0]
    parts = [
        f"<text class='k' y='14'>{escape_html(key, (width - 70) // 8)}</text>"
        f"<text class='k e' x='{width}' y='14' style='fill:{colour(first_run)}'>{first['latest']}</text>"
    ]
    flags = [curve["flag"] for _, curve in curves if curve["flag"]]
    notice = []
    top = _TOP
    if flags and with_notice:
        notice = textwrap.wrap(describe_flag(flags[0]), width // 7)
        top += _LINE_HEIGHT * (len(notice) - 1)
    for index, line in enumerate(notice):
        parts.append(f"<text class='f' y='{28 + _LINE_HEIGHT * index}'>{escape_html(line)}</text>")
    if first["spread"] and not notice:
        parts.append(f"<text class='e' x='{width}' y='28'>{first['ranks']} ranks: {first['spread']}</text>")
    series = [(index, read_series(curve, smoothing)) for index, curve in curves]
    drawn = []
    for _, each in series:
        drawn += [rows for rows in (each.line, each.band) if rows is not None and rows.size]
    if not drawn:
        return "".join(parts)
    origins = [curve["origin"] for _, curve in curves if curve["points"]]
    flag_xs = [flag["x"] for flag in flags]
    xs = np.concatenate([origins, flag_xs, *(rows[0] for rows in drawn)])
    ys = np.concatenate([rows[1:].ravel() for rows in drawn])
    frame = _Frame(xs, ys, width, height, top, log_scale and bool((ys > 0).any()))
    parts.append(frame.axes())
    # Paths are in doubled coordinates, which gives half pixels without spending bytes on decimals.
    # The first run is drawn last, and so on top.
    paths = "".join(frame.curve(index, each) for index, each in reversed(series))
    parts.append(f"<g transform='scale(.5)'>{paths}</g>")
    for flag in flags:
        vertical_line = f"M{frame.x_pixel(flag['x']):.0f} {top}V{height - _BOTTOM}"
        parts.append(f"<path d='{vertical_line}' stroke='{RED}' stroke-dasharray='3'/>")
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
    """Labels with the fewest digits at which they all differ."""
    for digits in range(4, 17):
        labels = [_label(value, digits) for value in values]
        if len(set(labels)) == len(labels):
            return labels
    return [""] * len(values)


class _Frame:
    """Maps data to one panel's pixels."""

    def __init__(
        self, xs: np.ndarray, ys: np.ndarray, width: int, height: int, top: int, log_scale: bool
    ) -> None:
        self.width = width
        self.height = height
        self.top = top
        self.log_scale = log_scale
        self.first_x = xs.min()
        self.last_x = xs.max()
        if self.first_x == self.last_x:
            self.first_x -= 1
            self.last_x += 1
        if log_scale:
            ys = np.log10(ys[ys > 0])
        margin = 0.05 * (np.ptp(ys) or abs(ys[0]) or 10)  # a flat line, even at 0, needs a range too
        self.low = ys.min() - margin
        self.high = ys.max() + margin
        self.y_ticks = self._y_ticks()
        self.y_labels = _labels(self.y_ticks)
        # The left margin grows to fit the labels, since one that is cut off would read as another number.
        self.left_edge = max([_LEFT, *(5 + 7 * len(label) for label in self.y_labels)])

    def x_pixel(self, x: Any) -> Any:
        return np.interp(x, [self.first_x, self.last_x], [self.left_edge, self.width])

    def y_pixel(self, y: Any) -> Any:
        y = np.log10(np.maximum(y, 1e-300)) if self.log_scale else y
        return np.interp(y, [self.low, self.high], [self.height - _BOTTOM, self.top])

    def _y_ticks(self) -> list[float]:
        linear = ticks(self.low, self.high, 5)
        if not self.log_scale:
            return linear
        if self.high - self.low >= 2:
            return [10.0**exponent for exponent in linear if exponent == round(exponent)]
        decades = range(math.floor(self.low), math.ceil(self.high))
        candidates = [factor * 10.0**decade for decade in decades for factor in (1, 2, 5)]
        in_range = [value for value in candidates if self.low <= math.log10(value) <= self.high]
        if len(in_range) > 2:
            return in_range
        return ticks(10**self.low, 10**self.high, 5)

    def axes(self) -> str:
        grid = "".join(f"M{self.left_edge} {self.y_pixel(tick):.0f}.5H{self.width}" for tick in self.y_ticks)
        y_labels = [
            f"<text x='{self.left_edge - 5}' y='{self.y_pixel(tick) + 4:.0f}'>{label}</text>"
            for tick, label in zip(self.y_ticks, self.y_labels)
        ]
        steps = [step for step in ticks(self.first_x, self.last_x, self.width // 60) if step == round(step)]
        x_labels = [
            f"<text x='{self.x_pixel(step):.0f}' y='{self.height - _BOTTOM + 13}'>{label}</text>"
            for step, label in zip(steps, _labels(steps))
        ]
        return (
            f"<path class='g' d='{grid}'/>"
            f"<g class='e'>{''.join(y_labels)}</g><g class='m'>{''.join(x_labels)}</g>"
        )

    def curve(self, index: int, series: Series) -> str:
        ink = colour(index)
        parts = []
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
        points = np.rint(2 * np.stack([self.x_pixel(x), self.y_pixel(y)], axis=1)).astype(int)
        moves = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
        return f"M{points[0, 0]} {points[0, 1]}l{moves or '0 0'}"
