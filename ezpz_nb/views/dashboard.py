"""The dashboard's words, and its static forms: HTML with a picture, and plain text."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypedDict

from ezpz_nb.protocol.metrics import RunView
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.status import RankStatus
from ezpz_nb.views import charts
from ezpz_nb.views.series import by_metric, single_values, sparkline
from ezpz_nb.views.text import describe_flag, escape_html, format_bytes, format_number, plain, text_table

_STRIP_CELLS = 32
_NOT_LIVE = (
    "This is a picture, because no page has loaded the live chart. That needs anywidget where the Jupyter "
    "server is installed, too: pip install anywidget there, and reload the page."
)
_FIND_NAN = (
    "A NaN or infinity can spread between ranks before it is logged. "
    "To find where it begins, use %%distributed --find-nan."
)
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
    drawn = f", drawn at {run['x']:,}" if run["x"] != run["step"] else ""
    rate = f" · {format_number(run['rate'], 3)} steps/s" if run["rate"] else ""
    return f"step {run['step']:,}{drawn}{rate}"


def alias(run: Mapping[str, Any]) -> str:
    """What `--run` finds this run by, whatever its name: its folder under outputs/runs, or else its path."""
    path = PurePath(run["path"])
    return plain(
        path.parent.name if path.match("outputs/runs/*/metrics.jsonl") else run["path"] or run["name"]
    )


def labels(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The runs' names, except for those that share one."""
    names = [run["name"] for run in runs]
    return [name if names.count(name) == 1 else alias(run) for name, run in zip(names, runs)]


def notes(runs: Sequence[RunView], earlier: Sequence[RunView] = (), finds_nan: bool = False) -> list[str]:
    found = list(dict.fromkeys(note for run in runs for note in run["notes"]))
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
) -> str:
    """Where dashboard.js has been loaded, it takes over the element and hides what is in it.

    Each panel is a picture of its own, and words are outside them, so that all wraps in a narrow pane.
    """
    shown = [*runs, *earlier]
    names, panels, single = (
        [escape_html(name) for name in labels(shown)],
        by_metric(shown),
        single_values(shown),
    )
    lines = [
        f"<div>{_coloured(charts.colour(index), '●')} <b>{names[index]}</b> · {progress(run)}</div>"
        for index, run in enumerate(shown)
    ]
    for key, curves in panels.items():
        for index, curve in curves:
            if curve["flag"]:
                whose = f"{names[index]}, " if len(shown) > 1 else ""
                notice = f"{whose}{escape_html(key)}: {describe_flag(curve['flag'])}"
                lines.append(f"<div>{_coloured(charts.RED, notice)}</div>")
    drawn = {key: curves for key, curves in panels.items() if key not in single}
    pictures = [
        charts.as_image(
            charts.draw_panel(key, curves, len(drawn), style.log_scale, style.smoothing),
            f"{key} {curves[0][1]['latest']}",
        )
        for key, curves in drawn.items()
    ]
    figures = [
        f"{escape_html(key)}&nbsp;"
        + "&nbsp;".join(_coloured(charts.colour(index), curve["latest"]) for index, curve in panels[key])
        for key in single
    ]
    lines += [f"<div>{part}</div>" for part in ("".join(pictures), " · ".join(figures)) if part]
    small = [*notes(runs, earlier, finds_nan), _strip_text(strip), _NOT_LIVE * not_live]
    lines += [f"<div><small>{escape_html(line)}</small></div>" for line in small if line]
    return (
        f'<ezpz-dashboard data-id="{identity}" class="tex2jax_ignore mathjax_ignore">'
        f'<div class="ezpz-static">{"".join(lines)}</div></ezpz-dashboard>'
    )


def _coloured(colour: str, markup: str) -> str:
    return f'<span style="color:{colour}">{markup}</span>'


def as_text(runs: Sequence[RunView], strip: Sequence[StripCell], finds_nan: bool = False) -> str:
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
        lines += [f"{name} · {progress(run)}", text_table(rows, left=5)]
    return "\n".join(filter(None, [*lines, *notes(runs, (), finds_nan), _strip_text(strip)]))


def as_line(runs: Sequence[RunView]) -> str:
    """For a terminal, where output cannot be replaced."""
    return " | ".join(
        f"{progress(run)} · " + " ".join(f"{curve['key']}={curve['latest']}" for curve in run["curves"])
        for run in runs
    )


def _strip_text(strip: Sequence[StripCell]) -> str:
    shown = strip if len(strip) <= 8 else [cell for cell in strip if cell["state"] in _WORST_FIRST[:2]][:8]
    return " · ".join(f"{cell['label']} {cell['state']} {cell['memory']}".strip() for cell in shown)
