"""A profile as HTML with pictures. It has no script, and takes the colour of its text from the page."""

from __future__ import annotations

import html
import re

from ezpz_nb.protocol.profile import Report
from ezpz_nb.views import profiles
from ezpz_nb.views.charts import as_image, picture
from ezpz_nb.views.profiles import ProfileView, RankTime
from ezpz_nb.views.styles import NO_MATH
from ezpz_nb.views.text import COLOURS, escape_html, format_seconds

_FOLDED_RANKS = 16
_FOLDED_TREE_LINES = 30
_PARTS = {"compute": COLOURS[0], "other": "#9aa0aa", "communication": COLOURS[2], "waiting": COLOURS[1]}
_CHART_WIDTH = 420
# Where a long name may be broken. CSS cannot do this: JupyterLab drops it if the notebook is not trusted.
_BREAKS = re.compile(r"(?<=[a-z)])(?=[A-Z#._])")


def as_html(view: ProfileView) -> str:
    parts = [
        f"<div><b>{profiles.heading(view)}</b></div>",
        _verdict(view),
        _side_by_side(_rank_chart(view), table(profiles.rank_rows(view))),
    ]
    if differences := table(profiles.difference_rows(view)):
        remark = note(profiles.difference_note(view))
        parts.append(f'<div style="margin-bottom:14px">{differences}{remark}</div>')
    parts.append(_side_by_side(_operator_chart(view.report), _operators(view.report)))
    for time in profiles.shown_ranks(view, _FOLDED_RANKS):
        if time.rank != view.rank:
            parts.append(_folded(view.reports[time.rank], time))
    notes = profiles.notes(view, has_all_ranks=len(view.ranks) <= _FOLDED_RANKS)
    parts += map(note, notes)
    return f'<div class="ezpz-profile {NO_MATH}">{"".join(parts)}</div>'


def _verdict(view: ProfileView) -> str:
    """`rank 2 is the slowest`, before the colon, is highlighted."""
    highlighted = ""
    if view.slowest is not None:
        highlighted, _, _ = view.verdict.partition(":")
    rest = escape_html(view.verdict.removeprefix(highlighted))
    return f'<div style="margin-bottom:8px"><b style="color:{COLOURS[1]}">{highlighted}</b>{rest}</div>'


def _side_by_side(chart: str, beside: str) -> str:
    """One above the other on a narrow page."""
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:0 28px;align-items:flex-start">'
        f'<div style="max-width:100%">{chart}</div>{beside}</div>'
    )


def note(text: str) -> str:
    return f"<div><small>{escape_html(text)}</small></div>"


def _folded(report: Report, time: RankTime) -> str:
    what = "Operators" if report["kind"] == "torch" else "Calls"
    waits = f", which waits {format_seconds(time.waiting)}" if time.waiting >= 1e-3 else ""
    body = _operators(report, _FOLDED_TREE_LINES) or note("Nothing was recorded.")
    summary = f'<summary style="cursor:pointer">{what} of rank {time.rank}{waits}</summary>'
    return f"<details>{summary}{body}</details>"


def _operators(report: Report, tree_lines: int | None = None) -> str:
    if tree := profiles.call_tree(report, tree_lines):
        style = "max-width:100%;overflow-x:auto;white-space:pre;margin:0 0 10px"
        return f'<pre style="{style}">{html.escape(tree)}</pre>'
    return table(profiles.operator_rows(report))


def table(rows: list[list[str]]) -> str:
    def line(row: list[str], tag: str) -> str:
        name = row[0]
        pieces = _BREAKS.split(name) if len(name) > 20 else [name]
        first = "<wbr>".join(map(escape_html, pieces))
        cells = "".join(f"<{tag}>{escape_html(cell).replace(' ', '&nbsp;')}</{tag}>" for cell in row[1:])
        return f'<tr><{tag} style="text-align:left">{first}</{tag}>{cells}</tr>'

    if not rows:
        return ""
    body = "".join(line(row, "td") for row in rows[1:])
    return (
        '<div style="max-width:100%;overflow-x:auto"><table style="margin:0 0 10px">'
        f"<thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table></div>"
    )


def _bar(x: float, y: int, width: float, colour: str) -> str:
    return f"<rect x='{x:.1f}' y='{y}' width='{width:.1f}' height='13' fill='{colour}'/>"


def _operator_chart(report: Report) -> str:
    ops = report["ops"][:6]
    if not ops:
        return ""
    on_device = any(op["device_seconds"] for op in ops)
    costs = [op["device_seconds"] if on_device else op["self_seconds"] for op in ops]
    title = f"{'Device' if on_device else 'Self'} time on rank {report['rank']}"
    shapes = [f"<text class='k' y='14'>{title}</text>"]
    for row, (op, cost) in enumerate(zip(ops, costs)):
        y = 26 + 19 * row
        width = 180 * cost / (costs[0] or 1)
        is_collective = op["name"].startswith(("gloo:", "nccl:", "xccl:"))
        shapes += [
            f"<text class='e' x='184' y='{y + 10}'>{escape_html(op['name'], 30)}</text>",
            _bar(190, y, width, _PARTS["communication" if is_collective else "compute"]),
            f"<text x='{195 + width:.0f}' y='{y + 10}'>{format_seconds(cost)}</text>",
        ]
    return as_image(picture(_CHART_WIDTH, 32 + 19 * len(ops), "".join(shapes)), title)


def _rank_chart(view: ProfileView) -> str:
    ranks = profiles.shown_ranks(view)
    parts = profiles.parts_of_time(view)
    title = "Where each rank's time went"
    shapes = [f"<text class='k' y='14'>{title}</text>"]
    for row, time in enumerate(ranks):
        x = 62.0
        y = 26 + 19 * row
        mark = f" style='fill:{COLOURS[1]};font-weight:600'" if time.rank == view.slowest else ""
        shapes.append(f"<text y='{y + 10}'{mark}>rank {time.rank}</text>")
        for part in parts:
            width = 350 * getattr(time, part) / (time.seconds or 1)
            shapes.append(_bar(x, y, width, _PARTS[part]))
            x += width
    # The legend.
    x = 62
    y = 32 + 19 * len(ranks)
    for part in parts:
        shapes.append(f"{_bar(x, y, 13, _PARTS[part])}<text x='{x + 17}' y='{y + 10}'>{part}</text>")
        x += 32 + 6 * len(part)
    return as_image(picture(_CHART_WIDTH, 55 + 19 * len(ranks), "".join(shapes)), title)
