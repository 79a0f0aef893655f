"""The dashboard's words, and its static forms: HTML with a picture, and plain text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from ezpz_nb.protocol.metrics import RunView
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.status import RankStatus
from ezpz_nb.views import charts
from ezpz_nb.views.series import sparkline
from ezpz_nb.views.text import describe_flag, escape_html, format_bytes, format_number, text_table

_STRIP_CELLS = 32
_WORST_FIRST = ("dead", "stuck", "waiting", "starting", "busy", "idle")


@dataclass(frozen=True)
class Style:
    log_scale: bool = False
    smoothing: float = 0.0


class StripCell(TypedDict):
    label: str
    state: str
    memory: str


def rank_strip(ranks: Sequence[RankStatus]) -> list[StripCell]:
    """One cell a rank. In a large world a cell stands for several: their worst state and largest memory."""
    size = max(1, math.ceil(len(ranks) / _STRIP_CELLS))
    cells = []
    for start in range(0, len(ranks), size):
        group = ranks[start : start + size]
        states = {status.state for status in group}
        state = next((state for state in _WORST_FIRST if state in states), group[0].state)
        memory = format_bytes(max(status.memory for status in group))
        if device_memory := max(status.device_memory for status in group):
            memory += f" + {format_bytes(device_memory)} on device"
        troubled = [status.rank for status in group if status.state == state and state in _WORST_FIRST[:2]]
        label = name_ranks(troubled if 0 < len(troubled) <= 4 else [status.rank for status in group])
        cells.append(StripCell(label=label, state=state, memory="" if state == "dead" else memory))
    return cells


def progress(run: RunView) -> str:
    """Return `step 1,200 · 96.1 steps/s`."""
    rate = f" · {format_number(run['rate'], 3)} steps/s" if run["rate"] else ""
    return f"step {run['step']:,}{rate}"


def notes(runs: Sequence[RunView]) -> list[str]:
    found = list(dict.fromkeys(note for run in runs for note in run["notes"]))
    if hidden := max((run["hidden"] for run in runs), default=0):
        found.append(
            f"Metrics with no panel here: {hidden}. Choose with %ezpz_metrics --plot --keys NAME ..."
        )
    return found


def as_html(identity: str, runs: Sequence[RunView], strip: Sequence[StripCell], style: Style) -> str:
    """Where dashboard.js has been loaded, it takes over the element and hides what is in it."""
    latest = ", ".join(f"{curve['key']} {curve['latest']}" for curve in runs[0]["curves"])
    lines = [f"<div><b>{escape_html(run['name'])}</b> · {progress(run)}</div>" for run in runs]
    lines.append(charts.as_image(charts.draw(runs, style.log_scale, style.smoothing), latest))
    small = [*notes(runs), _strip_text(strip)]
    lines += [f"<div><small>{escape_html(line)}</small></div>" for line in small if line]
    return (
        f'<ezpz-dashboard data-id="{identity}" class="tex2jax_ignore mathjax_ignore">'
        f'<div class="ezpz-static">{"".join(lines)}</div></ezpz-dashboard>'
    )


def as_text(runs: Sequence[RunView], strip: Sequence[StripCell]) -> str:
    lines = []
    for run in runs:
        rows = [
            [
                f"  {curve['key']}",
                curve["latest"],
                sparkline(curve, 24 if len(run["curves"]) <= 8 else 8),
                f"{curve['ranks']} ranks: {curve['spread']}" if curve["spread"] else "",
                describe_flag(curve["flag"]) if curve["flag"] else "",
            ]
            for curve in run["curves"]
        ]
        lines += [f"{run['name']} · {progress(run)}", text_table(rows, left=5)]
    return "\n".join(filter(None, [*lines, *notes(runs), _strip_text(strip)]))


def as_line(runs: Sequence[RunView]) -> str:
    """For a terminal, where output cannot be replaced."""
    return " | ".join(
        f"{progress(run)} · " + " ".join(f"{curve['key']}={curve['latest']}" for curve in run["curves"])
        for run in runs
    )


def _strip_text(strip: Sequence[StripCell]) -> str:
    shown = strip if len(strip) <= 8 else [cell for cell in strip if cell["state"] in _WORST_FIRST[:2]][:8]
    return " · ".join(f"{cell['label']} {cell['state']} {cell['memory']}".strip() for cell in shown)
