"""The ranks' variables as a table, in HTML and in text."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ezpz_nb.views.charts import RED
from ezpz_nb.views.regions import format_shape
from ezpz_nb.views.styles import styled
from ezpz_nb.views.text import escape_html, format_bytes, plain, text_table

_HEADINGS = ("name", "across ranks", "type", "shape", "device", "memory", "value")
_MOST_BYTES = 150_000  # of HTML; the text of the same rows takes less


@dataclass(frozen=True)
class Variable:
    name: str
    type: str
    shape: tuple[int, ...] | None
    device: str
    bytes: int | None  # on the rank that has most
    across_ranks: str  # same, differs, sharded, only 0,2-3, or not compared
    value: str  # a short text, if it is alike on all ranks
    values: dict[str, str]  # if not, by ranks such as 0,2-3
    note: str


@dataclass(frozen=True)
class Listing:
    variables: list[Variable]  # those that differ come first
    notes: list[str]


def _cells(each: Variable) -> list[str]:
    shape = "" if each.shape is None else format_shape(each.shape)
    memory = "" if each.bytes is None else format_bytes(each.bytes)
    return [
        plain(text, 60)
        for text in (
            each.name,
            each.across_ranks.replace("only", "only on"),
            each.type,
            shape,
            each.device,
            memory,
        )
    ]


def _row(each: Variable) -> str:
    name, across, *rest = map(escape_html, _cells(each))
    stands_out = across == "differs" or across.startswith("only")
    across = f'<b style="color:{RED}">{across}</b>' if stands_out else f"<span>{across}</span>"
    lines = [escape_html(each.value)] * bool(each.value)
    lines += [f"<i>[{who}]</i> {escape_html(text)}" for who, text in each.values.items()]
    lines += [f"<i>{escape_html(each.note, 300)}</i>"] * bool(each.note)
    cells = " ".join(f"<span>{cell}</span>" for cell in rest)
    return f'<div class="r"><b>{name}</b> {across} {cells} <div>{"<br>".join(lines)}</div></div>'


def _shown(listing: Listing) -> tuple[list[Variable], list[str]]:
    """The rows that fit, and the lines below them."""
    shown, size = [], 0
    for each in listing.variables:
        if (size := size + len(_row(each).encode())) > _MOST_BYTES:
            break
        shown.append(each)
    counts = Counter(
        "on some ranks only" if (word := each.across_ranks)[:4] == "only" else word
        for each in listing.variables
    )
    total = ", ".join(
        f"{count:,} {'differ' if word == 'differs' and count > 1 else word}" for word, count in counts.items()
    )
    notes = [f"Variables: {total}." if total else "The ranks have no variables of yours yet.", *listing.notes]
    if len(shown) < len(listing.variables):
        notes.append(
            f"The first {len(shown):,} are shown, and the DataFrame has all. %ezpz_whos PATTERN chooses."
        )
    return shown, [plain(note, 400) for note in notes]


def as_html(listing: Listing) -> str:
    shown, notes = _shown(listing)
    heading = f'<div class="r h">{" ".join(f"<i>{each}</i>" for each in _HEADINGS)}</div>' * bool(shown)
    below = "".join(f"<div><i>{escape_html(note)}</i></div>" for note in notes)
    return styled(__file__, "ezpz-whos", heading + "".join(map(_row, shown)) + below)


def as_text(listing: Listing) -> str:
    shown, notes = _shown(listing)
    lines = (
        text_table([_HEADINGS[:-1], *map(_cells, shown)], left=len(_HEADINGS)).splitlines() if shown else []
    )
    for index, each in enumerate(shown, 1):
        details = [each.value, *(f"[{who}] {text}" for who, text in each.values.items()), each.note]
        lines[index] += "".join(f"\n    {plain(line, 300)}" for line in details if line)
    return "\n".join([*lines, *notes])
