"""A profile of memory as HTML with a picture. It takes the colour of its text from the page."""

from __future__ import annotations

from ezpz_nb.protocol.profile import MEMORY_KINDS, MemoryReport
from ezpz_nb.views import memory
from ezpz_nb.views.charts import as_image, picture, ticks
from ezpz_nb.views.memory import MemoryView
from ezpz_nb.views.profile_html import note, table
from ezpz_nb.views.styles import NO_MATH
from ezpz_nb.views.text import COLOURS, GREY, RED, escape_html, format_bytes, format_seconds

_COLOURS = (COLOURS[0], COLOURS[2], COLOURS[3], COLOURS[1], "#9aa0aa", COLOURS[6])  # of the kinds
# In pixels.
_LEFT = 56
_RIGHT = 560
_TOP = 22
_BOTTOM = 190
_LEGEND_WIDTH = 200


def as_html(view: MemoryView) -> str:
    report = view.report
    ranks = memory.shown_ranks(view)
    parts = [
        f"<div><b>{escape_html(memory.heading(view))}</b></div>",
        _details(report),
        table(memory.rank_rows(view)),
    ]
    for rank in ranks:
        if rank != view.rank:
            other = view.reports[rank]
            title = f"Rank {rank}, with a peak of {format_bytes(sum(other['peak']))}"
            parts.append(
                f'<details><summary style="cursor:pointer">{title}</summary>{_details(other)}</details>'
            )
    parts += map(note, memory.notes(view, has_all_ranks=len(ranks) == len(view.reports)))
    return f'<div class="ezpz-profile {NO_MATH}">{"".join(parts)}</div>'


def _details(report: MemoryReport) -> str:
    sentences = "".join(
        f"<div>{escape_html(line)}</div>" for line in memory.describe_peak(report).split("\n")
    )
    chart = f'<div style="max-width:100%;margin:8px 0">{_chart(report)}</div>'
    return sentences + chart + table(memory.line_rows(report)) + table(memory.module_rows(report))


def _chart(report: MemoryReport) -> str:
    timeline = report["timeline"]
    top = max(map(sum, timeline))
    if not top:
        return ""
    seconds = len(timeline) * report["period"]

    def x_of(time: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * time / seconds

    def y_of(size: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * size / top)

    shapes = []
    for size in ticks(0, top, 5):
        shapes.append(f"<path class='g' d='M{_LEFT} {y_of(size)}.5H{_RIGHT}'/>")
        shapes.append(f"<text class='e' x='{_LEFT - 5}' y='{y_of(size) + 4}'>{format_bytes(size)}</text>")
    for time in ticks(0, seconds, 7):
        shapes.append(
            f"<text class='m' x='{x_of(time):.0f}' y='{_BOTTOM + 15}'>{format_seconds(time)}</text>"
        )

    # Each kind is drawn from the axis up, and the kinds below it are drawn over it.
    kinds = memory.kinds_in(timeline)
    for kind in reversed(kinds):
        heights = [y_of(sum(sizes[: kind + 1])) for sizes in timeline]
        steps = [
            f"H{x_of(number * report['period']):.1f}V{height}"
            for number, height in enumerate(heights)
            if not number or height != heights[number - 1]
        ]
        shapes.append(
            f"<path fill='{_COLOURS[kind]}' d='M{_LEFT} {_BOTTOM}{''.join(steps)}H{_RIGHT}V{_BOTTOM}z'/>"
        )
    peak_x = x_of((report["peak_seconds"] // report["period"] + 0.5) * report["period"])
    shapes.append(f"<path fill='{RED}' d='M{peak_x:.1f} {_TOP - 2}l-5 -8h10z'/>")

    shapes.append(f"<text class='k' x='{_RIGHT + 20}' y='{_TOP + 6}' style='fill:{GREY}'>At the peak</text>")
    for row, kind in enumerate(reversed(kinds)):
        y = _TOP + 18 + 20 * row
        at_peak = format_bytes(report["peak"][kind])
        shapes += [
            f"<rect x='{_RIGHT + 20}' y='{y}' width='13' height='13' fill='{_COLOURS[kind]}'/>",
            f"<text x='{_RIGHT + 38}' y='{y + 10}'>{MEMORY_KINDS[kind]}</text>",
            f"<text class='e' x='{_RIGHT + _LEGEND_WIDTH - 10}' y='{y + 10}'>{at_peak}</text>",
        ]
    description = (
        f"Memory over time on rank {report['rank']}. At the peak: {memory.describe_split(report['peak'])}"
    )
    return as_image(picture(_RIGHT + _LEGEND_WIDTH, _BOTTOM + 22, "".join(shapes)), description)
