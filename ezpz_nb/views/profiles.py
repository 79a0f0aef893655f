"""What a profile shows, and its text form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.protocol.profile import Report, was_cut_short
from ezpz_nb.views.text import format_bytes, format_count, format_seconds, join_nonempty, plain, text_table

# How many of each are shown.
_OPERATORS = 10
_RANKS = 8
_DIFFERENCES = 5
_TREE_WIDTH = 160
_NOTABLE_SHARE = 0.03  # a difference gets a row if it is more than this share of all differences together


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
class Difference:
    """One operator on one rank, and the median of the other ranks."""

    name: str
    seconds: float
    others_seconds: float
    calls: float | None = None
    others_calls: float | None = None

    @property
    def extra_seconds(self) -> float:
        return self.seconds - self.others_seconds


@dataclass(frozen=True)
class ProfileView:
    reports: Mapping[int, Report]
    rank: int  # whose operators are shown
    ranks: Sequence[RankTime]
    slowest: int | None
    verdict: str
    differences: Sequence[Difference]  # of that rank
    notes: Sequence[str]

    @property
    def report(self) -> Report:
        return self.reports[self.rank]


def as_text(view: ProfileView) -> str:
    differences = difference_rows(view)
    parts = [
        join_nonempty("\n", [heading(view), view.verdict]),
        f"{text_table(differences)}\n{difference_note(view)}" if differences else "",
        operators_as_text(view.report),
        text_table(rank_rows(view)),
        "\n".join(map(plain, notes(view, has_all_ranks=len(view.ranks) == 1))),
    ]
    return join_nonempty("\n\n", parts)


def operators_as_text(report: Report) -> str:
    return call_tree(report) or text_table(operator_rows(report))


def heading(view: ProfileView) -> str:
    report = view.report
    count = len(view.ranks)
    where = f"{count} ranks" if count > 1 else f"rank {report['rank']}"
    span = format_seconds(report["seconds"])
    if was_cut_short(report):
        span = f"the first {format_seconds(report['recorded'])} of {span}"
    flops = sum(op["flops"] for op in report["ops"])
    work = f", {format_count(flops)}FLOPs on rank {report['rank']}" if flops >= 1000 else ""
    return f"Profile of {where}: {span}{work}"


def call_tree(report: Report, limit: int | None = None) -> str:
    lines = [plain(line, _TREE_WIDTH) for line in report["tree"].splitlines()]
    if limit is not None and len(lines) > limit:
        lines[limit:] = ["…"]
    return "\n".join([f"Calls on rank {report['rank']}, in seconds", *lines]) if lines else ""


def notes(view: ProfileView, has_all_ranks: bool) -> list[str]:
    found = []
    if not view.report["ops"]:
        found.append(f"Nothing was recorded on rank {view.rank}.")
    hidden = len(view.ranks) - _RANKS
    if hidden > 0:
        found.append(f"The ranks that waited least and most are shown; .ranks has the other {hidden}.")
    if not has_all_ranks:
        what = "operators" if view.report["kind"] == "torch" else "calls"
        found.append(f"For the {what} of any rank: .for_rank(N) on %ezpz_profile, or on profiler.profile.")
    return [*found, *view.notes]


def shown_ranks(view: ProfileView, count: int = _RANKS) -> list[RankTime]:
    """The view's own rank, and those that waited least and most."""
    own = [time for time in view.ranks if time.rank == view.rank]
    others = sorted((time for time in view.ranks if time.rank != view.rank), key=lambda time: time.waiting)
    if len(others) >= count:
        others = others[: count // 2 - 1] + others[-count // 2 :]
    return sorted(own + others, key=lambda time: time.rank)


def parts_of_time(view: ProfileView) -> list[str]:
    if view.report["kind"] == "torch":
        return ["compute", "other", "communication", "waiting"]
    return ["compute", "communication", "waiting"]


def difference_rows(view: ProfileView) -> list[list[str]]:
    """A heading, the few largest differences, and the rest as one row."""
    by_size = sorted(view.differences, key=lambda row: -abs(row.extra_seconds))
    threshold = _NOTABLE_SHARE * sum(abs(row.extra_seconds) for row in by_size)
    if not threshold:
        return []
    largest = by_size[:_DIFFERENCES]
    # None is notable where a slower device adds a little to every operator.
    shown = [row for row in largest if abs(row.extra_seconds) > threshold] or largest
    rest = by_size[len(shown) :]
    shown.sort(key=lambda row: -row.extra_seconds)
    own_seconds = sum(row.seconds for row in rest)
    others_seconds = sum(row.others_seconds for row in rest)
    if own_seconds or others_seconds:
        shown.append(Difference("(everything else)", own_seconds, others_seconds))
    other_ranks = [time.rank for time in view.ranks if time.rank != view.rank]
    others = f"Rank {other_ranks[0]}" if len(other_ranks) == 1 else "Others"
    head = [f"How rank {view.rank} differs", "Extra", f"Rank {view.rank}", others]
    if any(row.calls is not None for row in shown):
        head.append("Calls")
    return [head, *(_difference_row(row)[: len(head)] for row in shown)]


def _difference_row(row: Difference) -> list[str]:
    extra = round(row.extra_seconds, 6)
    return [
        plain(row.name, 60),
        ("+" if extra > 0 else "") + format_seconds(extra),
        format_seconds(round(row.seconds, 6)),
        format_seconds(round(row.others_seconds, 6)),
        "" if row.calls is None else f"{row.calls:,.0f} vs {row.others_calls:,.0f}",
    ]


def difference_note(view: ProfileView) -> str:
    found = ["Collectives are left out: the faster ranks wait there, which is the effect and not the cause."]
    if len(view.ranks) > 2:
        found.append(f"Others is the median of {len(view.ranks) - 1:,} ranks.")
    if any(map(was_cut_short, view.reports.values())):
        found.append("Times are scaled to the period that all ranks recorded.")
    return " ".join(found)


def operator_rows(report: Report) -> list[list[str]]:
    ops = report["ops"][:_OPERATORS]
    if not ops:
        return []
    rows = [[f"Operator on rank {report['rank']}", "Device", "Self", "Total", "Calls", "Memory", "FLOPs"]]
    for op in ops:
        rows.append(
            [
                plain(op["name"], 44),
                format_seconds(op["device_seconds"]),
                format_seconds(op["self_seconds"]),
                format_seconds(op["total_seconds"]),
                f"{op['calls'] or 0:,}",
                format_bytes(op["memory_bytes"]) if op["memory_bytes"] else "",
                format_count(op["flops"]) if op["flops"] else "",
            ]
        )
    if not any(op["device_seconds"] for op in ops):
        device_column = rows[0].index("Device")
        for row in rows:
            del row[device_column]
    return rows


def rank_rows(view: ProfileView) -> list[list[str]]:
    parts = parts_of_time(view)
    rows = [
        [str(time.rank), *(format_seconds(getattr(time, part)) for part in parts)]
        for time in shown_ranks(view)
    ]
    return [["Rank", *map(str.capitalize, parts)], *rows]
