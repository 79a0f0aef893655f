"""The dashboard's words, and its static forms: HTML with a picture, and plain text."""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypedDict

from ezpz_nb.protocol.metrics import CurveView, RunView
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.status import RankStatus
from ezpz_nb.views import charts
from ezpz_nb.views.series import by_metric, single_values, sparkline
from ezpz_nb.views.styles import NO_MATH
from ezpz_nb.views.text import (
    RED,
    describe_flag,
    escape_html,
    format_bytes,
    format_number,
    join_nonempty,
    plain,
    text_table,
)

_STRIP_CELLS = 32
_AMBER = "#e0a008"
_NOT_LIVE = (
    "This is a picture, because no page has loaded the live chart. That needs anywidget where the Jupyter "
    "server is installed, too: pip install anywidget there, and reload the page."
)
_FIND_NAN = (
    "A NaN or infinity can spread between ranks before it is logged. "
    "To find where it begins, use %%distributed --find-nan."
)
_FAULTY = ("dead", "stuck")
_WORST_FIRST = (*_FAULTY, "waiting", "starting", "busy", "idle")


@dataclass(frozen=True)
class Style:
    log_scale: bool = False
    smoothing: float = 0.0


class StripCell(TypedDict):
    """One entry in the strip below the charts, which shows the ranks' states."""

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
        in_that_state = [status.rank for status in group if status.state == state]
        if state in _FAULTY and len(in_that_state) <= 4:
            label = name_ranks(in_that_state)
        else:
            label = name_ranks([status.rank for status in group])
        cells.append(StripCell(label=label, state=state, memory="" if state == "dead" else memory))
    return cells


def describe_step(run: RunView) -> str:
    drawn = f", drawn at {run['x']:,}" if run["x"] != run["step"] else ""
    return f"step {run['step']:,}{drawn}"


def describe_rate(run: RunView) -> str:
    return f"{format_number(run['rate'], 3)} steps/s" if run["rate"] else ""


def _progress(run: RunView, drawn_at: float | None = None) -> str:
    """Return `step 1,200 · 96.1 steps/s`."""
    return join_nonempty(" · ", [describe_step(run), "" if drawn_at else describe_rate(run)])


def _describe_age(drawn_at: float | None) -> str:
    if not drawn_at:
        return ""
    when = time.strftime("%Y-%m-%d at %H:%M:%S %Z", time.localtime(drawn_at))
    return f"This picture is from {when}, before the cell had ended."


def alias(run: Mapping[str, Any]) -> str:
    """What `--run` finds this run by, whatever its name: its folder under outputs/runs, or else its path."""
    path = PurePath(run["path"])
    if path.match("outputs/runs/*/metrics.jsonl"):
        return plain(path.parent.name)
    return plain(run["path"] or run["name"])


def labels(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each run's name, or its alias where several runs share a name."""
    names = [run["name"] for run in runs]
    return [name if names.count(name) == 1 else alias(run) for name, run in zip(names, runs)]


def notes(runs: Sequence[RunView], earlier: Sequence[RunView] = (), finds_nan: bool = False) -> list[str]:
    all_notes = [note for run in runs for note in run["notes"]]
    found = list(dict.fromkeys(all_notes))
    if not finds_nan and any(run["flagged"] for run in runs):
        found.append(_FIND_NAN)
    if earlier:
        wanted = shlex.join(alias(run) for run in [*reversed(earlier), *runs])
        found.append(f"With this cell's earlier runs. As one table: %ezpz_metrics --runs {wanted}")
    if hidden := max((run["hidden"] for run in runs), default=0):
        found.append(
            f"Metrics with no panel here: {hidden}. Choose with %ezpz_metrics --plot --keys NAME ..."
        )
    return found


def as_html(
    identity: str,
    runs: Sequence[RunView],
    strip: Sequence[StripCell],
    style: Style,
    earlier: Sequence[RunView] = (),
    not_live: bool = False,
    finds_nan: bool = False,
    saved: str = "",
    warnings: Sequence[str] = (),
    drawn_at: float | None = None,
) -> str:
    """Where dashboard.js has been loaded, it takes over the element and hides what is in it.

    `drawn_at` is given while the cell runs. Such a picture may be the last that a page or a saved notebook
    gets, so it gives that time, and has neither the speed nor the busy ranks.

    Each panel is a picture of its own, with the text outside it, so that everything wraps in a narrow pane.
    """
    shown = [*runs, *earlier]
    names = [escape_html(name) for name in labels(shown)]
    panels = by_metric(shown)
    single = single_values(shown)
    lines = [
        f"{_coloured(charts.colour(index), '●')} <b>{names[index]}</b> · {_progress(run, drawn_at)}"
        for index, run in enumerate(shown)
    ]
    lines.append(_describe_age(drawn_at))
    for key, curves in panels.items():
        for index, curve in curves:
            if curve["flag"]:
                whose = f"{names[index]}, " if len(shown) > 1 else ""
                lines.append(_coloured(RED, f"{whose}{escape_html(key)}: {describe_flag(curve['flag'])}"))
    drawn = {key: curves for key, curves in panels.items() if key not in single}
    lines.append("".join(_panel_image(key, curves, len(drawn), style) for key, curves in drawn.items()))
    lines.append(" · ".join(_single_value(key, panels[key]) for key in single))
    lines += [f"{_coloured(_AMBER, '▲')} {escape_html(warning)}" for warning in warnings]
    footnotes = [*notes(runs, earlier, finds_nan), saved, _strip_text(strip, drawn_at)]
    if not_live:
        footnotes.append(_NOT_LIVE)
    lines += [f"<small>{escape_html(note)}</small>" for note in footnotes if note]
    body = "".join(f"<div>{line}</div>" for line in lines if line)
    return (
        f'<ezpz-dashboard data-id="{identity}" class="{NO_MATH}">'
        f'<div class="ezpz-static">{body}</div></ezpz-dashboard>'
    )


def _panel_image(key: str, curves: list[tuple[int, CurveView]], among: int, style: Style) -> str:
    svg = charts.draw_panel(key, curves, among, style.log_scale, style.smoothing)
    _, first_curve = curves[0]
    return charts.as_image(svg, f"{key} {first_curve['latest']}")


def _single_value(key: str, curves: list[tuple[int, CurveView]]) -> str:
    values = [_coloured(charts.colour(index), curve["latest"]) for index, curve in curves]
    return "&nbsp;".join([escape_html(key), *values])


def _coloured(colour: str, markup: str) -> str:
    return f'<span style="color:{colour}">{markup}</span>'


def as_text(
    runs: Sequence[RunView],
    strip: Sequence[StripCell],
    finds_nan: bool = False,
    saved: str = "",
    warnings: Sequence[str] = (),
    drawn_at: float | None = None,
) -> str:
    lines = []
    for name, run in zip(labels(runs), runs):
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
        lines += [f"{name} · {_progress(run, drawn_at)}", text_table(rows, left=5)]
    footnotes = [*notes(runs, (), finds_nan), saved, _strip_text(strip, drawn_at), _describe_age(drawn_at)]
    return join_nonempty("\n", [*lines, *warnings, *footnotes])


def as_line(runs: Sequence[RunView]) -> str:
    """For a terminal, where output cannot be replaced."""
    parts = []
    for run in runs:
        values = " ".join(f"{curve['key']}={curve['latest']}" for curve in run["curves"])
        parts.append(f"{_progress(run)} · {values}")
    return " | ".join(parts)


def _strip_text(strip: Sequence[StripCell], drawn_at: float | None) -> str:
    shown = strip
    if len(strip) > 8 or drawn_at:
        shown = [cell for cell in strip if cell["state"] in _FAULTY][:8]
    return " · ".join(f"{cell['label']} {cell['state']} {cell['memory']}".strip() for cell in shown)
