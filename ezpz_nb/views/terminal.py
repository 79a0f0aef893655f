"""Metrics drawn in text."""

from __future__ import annotations

import sys

import numpy as np

from ezpz_nb.protocol.metrics import CurveView
from ezpz_nb.views.series import read_series
from ezpz_nb.views.text import describe_flag, format_number

_WIDTH = 64
_HEIGHT = 8
# plotille draws with Braille characters, of which U+2800 is the blank one.
_DOTS_TO_ASCII = {chr(code): "*" for code in range(0x2801, 0x2900)}
_TO_ASCII = str.maketrans({**_DOTS_TO_ASCII, "\u2800": " ", "│": "|", "└": "+", "─": "-"})


def plot(curve: CurveView) -> str:
    import plotille

    title = f"{curve['key']} = {curve['latest']}"
    if curve["flag"]:
        title += f"  [{describe_flag(curve['flag'])}]"
    x, y = read_series(curve).line
    if not len(x):
        return title
    across = _to_canvas(x)
    up = _to_canvas(y)
    canvas = plotille.Canvas(_WIDTH, _HEIGHT)
    canvas.point(across[0], up[0])
    for x0, y0, x1, y1 in zip(across, up, across[1:], up[1:]):
        canvas.line(x0, y0, x1, y1)
    labels = [""] * _HEIGHT
    labels[-1] = format_number(y.min())
    if y.max() > y.min():
        labels[0] = format_number(y.max())
    rows = [f"{label:>10} │{row}" for label, row in zip(labels, canvas.plot().splitlines())]
    axis = " " * 11 + "└" + "─" * _WIDTH
    first = f"step {x.min():.0f}"
    last = f"{x.max():.0f}"
    axis_labels = " " * 12 + first + last.rjust(_WIDTH - len(first))
    return "\n".join([title, *rows, axis, axis_labels])


def _to_canvas(values: np.ndarray) -> list[float]:
    """Scale to between 0 and just under 1, since the canvas leaves out its upper and right edges."""
    return (0.999 * (values - values.min()) / (np.ptp(values) or 1)).tolist()


def show(text: str) -> None:
    """Print, also where a batch job's output is not UTF-8."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeError:
        text = text.translate(_TO_ASCII).encode(encoding, "replace").decode(encoding)
    print(text, flush=True)
