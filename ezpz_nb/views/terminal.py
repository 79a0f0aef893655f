"""Metrics drawn in text."""

from __future__ import annotations

import sys

import numpy as np

from ezpz_nb.protocol.metrics import CurveView
from ezpz_nb.views.series import read_series
from ezpz_nb.views.text import describe_flag, format_number

_WIDTH, _HEIGHT = 64, 8


def plot(curve: CurveView) -> str:
    import plotille

    title = f"{curve['key']} = {curve['latest']}" + (
        f"  [{describe_flag(curve['flag'])}]" if curve["flag"] else ""
    )
    x, y = read_series(curve).line
    if not len(x):
        return title
    # The canvas leaves out what lies on its upper and right edges.
    across, up = (0.999 * (values - values.min()) / (np.ptp(values) or 1) for values in (x, y))
    canvas = plotille.Canvas(_WIDTH, _HEIGHT)
    canvas.point(float(across[0]), float(up[0]))
    for segment in zip(across.tolist(), up.tolist(), across[1:].tolist(), up[1:].tolist()):
        canvas.line(*segment)
    labels = [format_number(y.max()) if np.ptp(y) else "", *[""] * (_HEIGHT - 2), format_number(y.min())]
    rows = [f"{label:>10} │{row}" for label, row in zip(labels, canvas.plot().splitlines())]
    first, last = f"step {x.min():.0f}", f"{x.max():.0f}"
    return "\n".join(
        [title, *rows, f"{'':>10} └{'─' * _WIDTH}", f"{'':>12}{first}{last:>{_WIDTH - len(first)}}"]
    )


def show(text: str) -> None:
    """Print, also where a batch job's output is not UTF-8."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeError:
        dots = dict.fromkeys(range(10241, 10496), "*")
        text = text.translate({**dots, 0x2800: " ", ord("│"): "|", ord("└"): "+", ord("─"): "-"})
        text = text.encode(encoding, "replace").decode(encoding)
    print(text, flush=True)
