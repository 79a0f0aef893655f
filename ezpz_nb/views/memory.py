"""What a profile of memory shows and its text form, and what an out-of-memory error adds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.protocol.profile import MEMORY_KINDS, NO_MODULE, MemoryReport, MemoryRow
from ezpz_nb.views.text import format_bytes, format_seconds, join_nonempty, plain, text_table

# How many of each are shown.
_LINES = 8
_MODULES = 8
_RANKS = 8
_VARIABLES = 5
_NOTABLE_SHARE = 0.005  # of the whole; a smaller line, module or variable gets no row
_TRACE = 0.001  # a smaller share is not shown at all
_NAME_WIDTH = 72
_HEADINGS = ("Parameters", "Gradients", "Optimizer", "Activations", "Other", "Untracked")
_LETTERS = "PGOA+?"  # of the kinds, in the picture of text
_PICTURE_WIDTH = 64
_PICTURE_HEIGHT = 8
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class MemoryView:
    reports: Mapping[int, MemoryReport]
    rank: int  # whose lines and modules are shown

    @property
    def report(self) -> MemoryReport:
        return self.reports[self.rank]


def as_text(view: MemoryView) -> str:
    report = view.report
    parts = [
        join_nonempty("\n", [heading(view), describe_split(report["peak"]), describe_peak(report)]),
        _picture(report),
        text_table(line_rows(report)),
        text_table(module_rows(report)),
        text_table(rank_rows(view)),
        "\n".join(notes(view, has_all_ranks=len(view.reports) == 1)),
    ]
    return join_nonempty("\n\n", parts)


def heading(view: MemoryView) -> str:
    report = view.report
    peak = sum(report["peak"])
    text = f"Peak memory on rank {view.rank} ({report['device']}): {format_bytes(peak)}"
    peaks = [sum(each["peak"]) for each in view.reports.values()]
    if len(peaks) == 1:
        return text
    if format_bytes(min(peaks)) == format_bytes(max(peaks)):
        return f"{text}, the same on each of {len(peaks):,} ranks"
    return f"{text}; the {len(peaks):,} ranks have {format_bytes(min(peaks))} to {format_bytes(max(peaks))}"


def describe_split(sizes: Sequence[int]) -> str:
    return ", ".join(f"{MEMORY_KINDS[kind]} {format_bytes(sizes[kind])}" for kind in kinds_in([sizes]))


def describe_peak(report: MemoryReport) -> str:
    ends = f"The cell began with {format_bytes(report['start'])} and left {format_bytes(report['end'])}."
    if not report["peak_line"]:
        return ends
    module = f" in {plain(report['peak_module'], _NAME_WIDTH)}," if report["peak_module"] else ""
    when = format_seconds(report["peak_seconds"])
    return f"{ends}\nThe peak came after {when},{module} at {plain(report['peak_line'])}"


def kinds_in(rows: Sequence[Sequence[int]]) -> list[int]:
    """The kinds of which any of the rows has more than a trace."""
    trace = _TRACE * max(map(sum, rows))
    return [kind for kind, column in enumerate(zip(*rows)) if max(column) > trace]


def _cell(size: int) -> str:
    return format_bytes(size) if size else ""


def _largest(rows: Sequence[MemoryRow], count: int, peak: int) -> list[MemoryRow]:
    """The largest rows, and the rest as one."""

    def size(row: MemoryRow) -> float:
        return max(sum(row["at_peak"]), row["most"] / 2)  # what was freed by the peak matters less

    chosen = [
        row for row in sorted(rows, key=size, reverse=True)[:count] if size(row) > _NOTABLE_SHARE * peak
    ]
    chosen.sort(key=lambda row: -sum(row["at_peak"]))
    rest = [sum(column) for column in zip(*(row["at_peak"] for row in rows if row not in chosen))]
    if sum(rest) > _TRACE * peak:
        chosen.append(MemoryRow(name="(everything else)", at_peak=rest, most=0))
    return chosen


def _split_rows(title: str, rows: Sequence[MemoryRow]) -> list[list[str]]:
    if not rows:
        return []
    kinds = kinds_in([row["at_peak"] for row in rows])
    table = [[title, "At the peak", *(_HEADINGS[kind] for kind in kinds)]]
    for row in rows:
        sizes = row["at_peak"]
        table.append([_cut(row["name"]), format_bytes(sum(sizes)), *(_cell(sizes[kind]) for kind in kinds)])
    return table


def _cut(name: str) -> str:
    line = plain(name)
    return line if len(line) <= _NAME_WIDTH else f"{line[: _NAME_WIDTH - 1]}…"


def line_rows(report: MemoryReport) -> list[list[str]]:
    rows = _largest(report["lines"], _LINES, sum(report["peak"]))
    table = _split_rows("Allocated by", rows)
    last_column = ["Its most", *(_cell(row["most"]) for row in rows)]
    return [[*cells, last] for cells, last in zip(table, last_column)]


def module_rows(report: MemoryReport) -> list[list[str]]:
    if all(row["name"] == NO_MODULE for row in report["modules"]):
        return []
    return _split_rows("Module", _largest(_join_repeats(report["modules"]), _MODULES, sum(report["peak"])))


def _join_repeats(rows: Sequence[MemoryRow]) -> list[MemoryRow]:
    """`blocks.0.mlp` and `blocks.1.mlp` become `blocks.*.mlp (2)`. The largest would else fill the table."""
    patterns = [_INDEX.sub("*", row["name"]) for row in rows]
    counts = Counter(patterns)
    joined: dict[str, MemoryRow] = {}
    for pattern, row in zip(patterns, rows):
        if pattern in joined:
            sizes = [sum(pair) for pair in zip(joined[pattern]["at_peak"], row["at_peak"])]
            joined[pattern] = MemoryRow(name=f"{pattern} ({counts[pattern]})", at_peak=sizes, most=0)
        else:
            joined[pattern] = row
    return list(joined.values())


def shown_ranks(view: MemoryView) -> list[int]:
    """The view's own rank, and those with the highest and the lowest peaks."""
    others = sorted(set(view.reports) - {view.rank}, key=lambda rank: (sum(view.reports[rank]["peak"]), rank))
    if len(others) >= _RANKS:
        others = others[: _RANKS // 2 - 1] + others[-_RANKS // 2 :]
    return sorted([view.rank, *others])


def rank_rows(view: MemoryView) -> list[list[str]]:
    if len(view.reports) == 1:
        return []
    ranks = shown_ranks(view)
    rows = [MemoryRow(name=str(rank), at_peak=view.reports[rank]["peak"], most=0) for rank in ranks]
    return _split_rows("Rank", rows)


def notes(view: MemoryView, has_all_ranks: bool) -> list[str]:
    report = view.report
    found = []
    peak, allocator_peak = sum(report["peak"]), report["allocator_peak"] or 0
    if allocator_peak > 1.02 * peak:
        found.append(
            f"The allocator's own peak was {format_bytes(allocator_peak)}. "
            "The rest was taken and freed inside an operator or compiled code."
        )
    if report["peak"][-1] > 0.02 * peak:
        found.append(
            "Untracked memory is in no tensor that was seen: workspaces, or a library's own buffers."
        )
    if len(view.reports) > _RANKS:
        hidden = len(view.reports) - _RANKS
        found.append(f"The ranks with the lowest and highest peaks are shown; .ranks has the other {hidden}.")
    if not has_all_ranks:
        found.append("For the lines and modules of any rank: .for_rank(N) on %ezpz_profile.")
    return [*found, *map(plain, report["notes"])]


def _picture(report: MemoryReport) -> str:
    timeline = report["timeline"]
    top = max(map(sum, timeline))
    if not top:
        return ""
    columns = []
    for column in range(_PICTURE_WIDTH):
        first = column * len(timeline) // _PICTURE_WIDTH
        end = max(first + 1, (column + 1) * len(timeline) // _PICTURE_WIDTH)
        columns.append(max(timeline[first:end], key=sum))
    lines = []
    for row in reversed(range(_PICTURE_HEIGHT)):
        height = top * (row + 0.5) / _PICTURE_HEIGHT
        label = format_bytes(top) if row == _PICTURE_HEIGHT - 1 else ""
        lines.append(f"{label:>8} |{''.join(_letter_at(sizes, height) for sizes in columns)}".rstrip())
    legend = "  ".join(f"{_LETTERS[kind]} {MEMORY_KINDS[kind]}" for kind in kinds_in(timeline))
    axis = f"{'0':>8} +" + f" {format_seconds(report['seconds'])}".rjust(_PICTURE_WIDTH, "-")
    return "\n".join([*lines, axis, f"{'':>10}{legend}"])


def _letter_at(sizes: Sequence[int], height: float) -> str:
    for letter, size in zip(_LETTERS, sizes):
        height -= size
        if height < 0:
            return letter
    return " "


def out_of_memory_text(
    rank: int,
    device: str,
    sizes: Sequence[int],
    holders: Sequence[tuple[str, str, Sequence[int]]],
    resident: int | None,
) -> str:
    """`holders` are variables, the largest first: a name, a description, and bytes by kind."""
    total = sum(sizes)
    if resident is None:
        start = f"Rank {rank} holds {format_bytes(total)} on {device}"
    else:
        start = (
            f"Rank {rank} holds {format_bytes(resident)} on the host, with {format_bytes(total)} in tensors"
        )
    lines = [join_nonempty(": ", [start, describe_split(sizes)]) + "."]
    rows = []
    for name, description, own in holders[:_VARIABLES]:
        if sum(own) > _NOTABLE_SHARE * total:
            kinds = [
                kind for kind, size in zip(MEMORY_KINDS, own) if size > 0.1 * sum(own) and kind != "other"
            ]
            rows.append(
                [f"{format_bytes(sum(own)):>9}", plain(name, 56), plain(description, 32), ", ".join(kinds)]
            )
    if rows:
        lines += ["Its largest variables:", text_table(rows, left=4)]
    lines.append("%%distributed --profile memory shows the peak by line and module.")
    return "\n".join(lines)
