"""A profile as text, and as HTML with a picture."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.protocol.profile import Operator, Report
from ezpz_nb.views.charts import as_image, picture
from ezpz_nb.views.text import (
    COLOURS,
    escape_html,
    format_bytes,
    format_count,
    format_seconds,
    plain,
    text_table,
)

_OPERATORS, _RANKS = 10, 8
_PARTS = {"compute": COLOURS[0], "other": "#9aa0aa", "communication": COLOURS[2], "waiting": COLOURS[1]}


@dataclass(frozen=True)
class RankTime:
    """`seconds`, and its four parts."""

    rank: int
    seconds: float
    compute: float
    other: float  # outside torch's operators: Python, data loading, I/O
    communication: float
    waiting: float


@dataclass(frozen=True)
class ProfileView:
    report: Report  # of the rank whose operators are shown
    ranks: Sequence[RankTime]
    slowest: int | None
    verdict: str
    notes: Sequence[str]
    trees: Mapping[int, str]  # of that rank and the slowest


def as_text(view: ProfileView) -> str:
    parts = [
        "\n".join(filter(None, [_heading(view), view.verdict])),
        _tree(view) or text_table(_operator_rows(view.report)),
        text_table(_rank_rows(view)),
        "\n".join(map(plain, _notes(view))),
    ]
    return "\n\n".join(filter(None, parts))


def as_html(view: ProfileView) -> str:
    finding, colon, rest = view.verdict.partition(":") if view.slowest is not None else ("", "", view.verdict)
    tree = _tree(view)
    tables = [
        f'<pre style="overflow-x:auto;white-space:pre;margin:0 0 10px">{html.escape(tree)}</pre>'
        if tree
        else _table(_operator_rows(view.report)),
        _table(_rank_rows(view)),
    ]
    return (
        f'<div class="ezpz-profile tex2jax_ignore mathjax_ignore"><div><b>{_heading(view)}</b></div>'
        f'<div style="margin-bottom:8px"><b style="color:{COLOURS[1]}">{finding}</b>'
        f"{colon}{escape_html(rest)}</div>"
        f"{as_image(_chart(view), 'Time by operator, and by rank')}"
        '<div style="display:flex;flex-wrap:wrap;gap:0 28px;align-items:flex-start">'
        f"{''.join(tables)}</div>"
        f"{''.join(f'<div><small>{escape_html(note)}</small></div>' for note in _notes(view))}</div>"
    )


def _heading(view: ProfileView) -> str:
    report, count = view.report, len(view.ranks)
    where = f"{count} ranks" if count > 1 else f"rank {report['rank']}"
    span = format_seconds(report["seconds"])
    if report["recorded"] < report["seconds"]:
        span = f"the first {format_seconds(report['recorded'])} of {span}"
    flops = sum(op["flops"] for op in report["ops"])
    work = f", {format_count(flops)}FLOPs on rank {report['rank']}" if flops >= 1000 else ""
    return f"Profile of {where}: {span}{work}"


def _tree(view: ProfileView) -> str:
    return "\n\n".join(
        "\n".join([f"Calls on rank {rank}, in seconds", *map(plain, tree.splitlines())])
        for rank, tree in view.trees.items()
        if tree
    )


def _notes(view: ProfileView) -> list[str]:
    notes = [] if view.report["ops"] else [f"Nothing was recorded on rank {view.report['rank']}."]
    if (hidden := len(view.ranks) - _RANKS) > 0:
        notes.append(f"The ranks that waited least and most are shown; .ranks has the other {hidden}.")
    return [*notes, *view.notes]


def _shown_ranks(view: ProfileView) -> list[RankTime]:
    by_waiting = sorted(view.ranks, key=lambda time: time.waiting)
    kept = by_waiting if len(by_waiting) <= _RANKS else by_waiting[: _RANKS // 2] + by_waiting[-_RANKS // 2 :]
    return sorted(kept, key=lambda time: time.rank)


def _parts(view: ProfileView) -> list[str]:
    return [part for part in _PARTS if part != "other" or view.report["kind"] == "torch"]


def _operator_rows(report: Report) -> list[list[str]]:
    ops = report["ops"][:_OPERATORS]
    device = any(op["device_seconds"] for op in ops)
    head = [
        f"Operator on rank {report['rank']}",
        *["Device"] * device,
        "Self",
        "Total",
        "Calls",
        "Memory",
        "FLOPs",
    ]
    rows = [
        [
            plain(op["name"], 44),
            *[format_seconds(op["device_seconds"])] * device,
            format_seconds(op["self_seconds"]),
            format_seconds(op["total_seconds"]),
            f"{op['calls'] or 0:,}",
            format_bytes(op["memory_bytes"]) if op["memory_bytes"] else "",
            format_count(op["flops"]) if op["flops"] else "",
        ]
        for op in ops
    ]
    return [head, *rows] if rows else []


def _rank_rows(view: ProfileView) -> list[list[str]]:
    parts = _parts(view)
    rows = [
        [str(time.rank), *(format_seconds(getattr(time, part)) for part in parts)]
        for time in _shown_ranks(view)
    ]
    return [["Rank", *map(str.capitalize, parts)], *rows]


def _table(rows: list[list[str]]) -> str:
    def line(row: list[str], tag: str) -> str:
        first, *others = map(escape_html, row)
        cells = "".join(f"<{tag}>{cell}</{tag}>" for cell in others)
        return f'<tr><{tag} style="text-align:left">{first}</{tag}>{cells}</tr>'

    if not rows:
        return ""
    body = "".join(line(row, "td") for row in rows[1:])
    return f'<table style="margin:0 0 10px"><thead>{line(rows[0], "th")}</thead><tbody>{body}</tbody></table>'


def _cost(op: Operator, on_device: bool) -> float:
    return op["device_seconds"] if on_device else op["self_seconds"]


def _bar(x: float, y: int, width: float, colour: str) -> str:
    return f"<rect x='{x:.1f}' y='{y}' width='{width:.1f}' height='13' fill='{colour}'/>"


def _chart(view: ProfileView) -> str:
    ops, ranks = view.report["ops"][:6], _shown_ranks(view)
    on_device = any(op["device_seconds"] for op in ops)
    title = f"{'Device' if on_device else 'Self'} time on rank {view.report['rank']}"
    shapes = [
        f"<text class='k' y='14'>{title}</text>",
        "<text class='k' x='490' y='14'>Where each rank's time went</text>",
    ]
    for row, op in enumerate(ops):
        y, cost = 26 + 19 * row, _cost(op, on_device)
        width = 210 * cost / (_cost(ops[0], on_device) or 1)
        is_collective = op["name"].startswith(("gloo:", "nccl:", "xccl:"))
        shapes += [
            f"<text class='e' x='184' y='{y + 10}'>{escape_html(op['name'], 30)}</text>",
            _bar(190, y, width, _PARTS["communication" if is_collective else "compute"]),
            f"<text x='{195 + width:.0f}' y='{y + 10}'>{format_seconds(cost)}</text>",
        ]
    for row, time in enumerate(ranks):
        x, y = 548.0, 26 + 19 * row
        mark = f" style='fill:{COLOURS[1]};font-weight:600'" if time.rank == view.slowest else ""
        shapes.append(f"<text x='490' y='{y + 10}'{mark}>rank {time.rank}</text>")
        for part in _parts(view):
            width = 340 * getattr(time, part) / (time.seconds or 1)
            shapes.append(_bar(x, y, width, _PARTS[part]))
            x += width
    x, y = 548, 32 + 19 * len(ranks)
    for part in _parts(view):
        shapes.append(f"{_bar(x, y, 13, _PARTS[part])}<text x='{x + 17}' y='{y + 10}'>{part}</text>")
        x += 32 + 6 * len(part)
    return picture(900, 36 + 19 * max(len(ops), len(ranks) + 1), "".join(shapes))
