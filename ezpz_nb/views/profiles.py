"""What a profile shows, and its text form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ezpz_nb.protocol.profile import Report
from ezpz_nb.views.text import format_bytes, format_count, format_seconds, plain, text_table

_OPERATORS, _RANKS, _DIFFERENCES, _TREE_WIDTH = 10, 8, 5, 160
_NOTABLE_SHARE = 0.03  # of all differences together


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
        "\n".join(filter(None, [heading(view), view.verdict])),
        f"{text_table(differences)}\n{difference_note(view)}" if differences else "",
        operators_as_text(view.report),
        text_table(rank_rows(view)),
        "\n".join(map(plain, notes(view, has_all_ranks=len(view.ranks) == 1))),
    ]
    return "\n\n".join(filter(None, parts))


def operators_as_text(report: Report) -> str:
    return call_tree(report) or text_table(operator_rows(report))


def heading(view: ProfileView) -> str:
    report, count = view.report, len(view.ranks)
    where = f"{count} ranks" if count > 1 else f"rank {report['rank']}"
    span = format_seconds(report["seconds"])
    if report["recorded"] < report["seconds"]:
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
    found = [] if view.report["ops"] else [f"Nothing was recorded on rank {view.rank}."]
    if (hidden := len(view.ranks) - _RANKS) > 0:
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
    return ["compute", *["other"] * (view.report["kind"] == "torch"), "communication", "waiting"]


def difference_rows(view: ProfileView) -> list[list[str]]:
    """The few largest differences, and the rest as one."""
    by_size = sorted(view.differences, key=lambda row: -abs(row.extra_seconds))
    least = _NOTABLE_SHARE * sum(abs(row.extra_seconds) for row in by_size)
    count = sum(abs(row.extra_seconds) > least for row in by_size[:_DIFFERENCES])
    if not least:
        return []
    count = count or _DIFFERENCES  # a slower device adds a little to every operator
    shown, rest = sorted(by_size[:count], key=lambda row: -row.extra_seconds), by_size[count:]
    own, others = sum(row.seconds for row in rest), sum(row.others_seconds for row in rest)
    if own or others:
        shown.append(Difference("(everything else)", own, others))
    counted = any(row.calls is not None for row in shown)
    peer = next(time.rank for time in view.ranks if time.rank != view.rank)
    peers = f"Rank {peer}" if len(view.ranks) == 2 else "Others"
    head = [f"How rank {view.rank} differs", "Extra", f"Rank {view.rank}", peers, *["Calls"] * counted]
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
    if any(report["recorded"] < report["seconds"] for report in view.reports.values()):
        found.append("Times are scaled to the stretch that all ranks recorded.")
    return " ".join(found)


def operator_rows(report: Report) -> list[list[str]]:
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


def rank_rows(view: ProfileView) -> list[list[str]]:
    parts = parts_of_time(view)
    rows = [
        [str(time.rank), *(format_seconds(getattr(time, part)) for part in parts)]
        for time in shown_ranks(view)
    ]
    return [["Rank", *map(str.capitalize, parts)], *rows]
