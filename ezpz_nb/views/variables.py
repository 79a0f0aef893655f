"""The ranks' variables as a table, in HTML and in text."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ezpz_nb.views.regions import format_shape
from ezpz_nb.views.styles import framed, table, table_row
from ezpz_nb.views.text import RED, escape_html, format_bytes, plain, text_table

_HEADINGS = ("name", "across ranks", "type", "shape", "device", "memory", "value")
_MOST_BYTES = 170_000  # of HTML; the text of the same rows takes less


@dataclass(frozen=True)
class Variable:
    name: str
    type: str
    shape: tuple[int, ...] | None
    device: str
    bytes: int | None  # on the rank that has most
    across_ranks: str  # same, differs, sharded, only 0,2-3, or not compared
    value: str  # a short text, if it is the same on all ranks
    values: dict[str, str]  # if not, the text for each group of ranks, such as 0,2-3
    note: str


@dataclass(frozen=True)
class Listing:
    variables: list[Variable]  # those that differ come first
    notes: list[str]


def _cells(variable: Variable) -> list[str]:
    shape = "" if variable.shape is None else format_shape(variable.shape)
    memory = "" if variable.bytes is None else format_bytes(variable.bytes)
    across_ranks = variable.across_ranks.replace("only", "only on")
    cells = [variable.name, across_ranks, variable.type, shape, variable.device, memory]
    return [plain(cell, 60) for cell in cells]


def _row(variable: Variable) -> str:
    name, across, *rest = map(escape_html, _cells(variable))
    stands_out = across == "differs" or across.startswith("only")
    if stands_out:
        across = f'<b style="color:{RED}">{across}</b>'
    lines = []
    if variable.value:
        lines.append(escape_html(variable.value))
    lines += [f"<i>[{ranks}]</i> {escape_html(text)}" for ranks, text in variable.values.items()]
    if variable.note:
        lines.append(f"<i>{escape_html(variable.note, 300)}</i>")
    value = "".join(f'<div style="min-width:14em;max-width:40em">{line}</div>' for line in lines)
    return table_row([f"<b>{name}</b>", across, *rest, value])


def _summary(variables: list[Variable]) -> str:
    if not variables:
        return "The ranks have no variables of yours yet."
    counts: Counter[str] = Counter()
    for variable in variables:
        is_on_some_ranks = variable.across_ranks.startswith("only")
        counts["on some ranks only" if is_on_some_ranks else variable.across_ranks] += 1
    parts = []
    for state, count in counts.items():
        words = "differ" if state == "differs" and count > 1 else state
        parts.append(f"{count:,} {words}")
    return f"Variables: {', '.join(parts)}."


def _shown(listing: Listing) -> tuple[list[Variable], list[str]]:
    """The rows that fit, and the lines below them."""
    shown = []
    size = 0
    for variable in listing.variables:
        size += len(_row(variable).encode())
        if size > _MOST_BYTES:
            break
        shown.append(variable)
    notes = [_summary(listing.variables), *listing.notes]
    if len(shown) < len(listing.variables):
        notes.append(
            f"The first {len(shown):,} are shown, and the DataFrame has all. %ezpz_whos PATTERN chooses."
        )
    return shown, [plain(note, 400) for note in notes]


def as_html(listing: Listing) -> str:
    shown, notes = _shown(listing)
    parts = [table(_HEADINGS, map(_row, shown))] if shown else []
    parts += [f"<div><i>{escape_html(note)}</i></div>" for note in notes]
    return framed("ezpz-whos", "".join(parts))


def as_text(listing: Listing) -> str:
    shown, notes = _shown(listing)
    lines = []
    if shown:  # the last column, the value, goes below each row instead
        lines = text_table([_HEADINGS[:-1], *map(_cells, shown)], left=len(_HEADINGS)).splitlines()
    for index, variable in enumerate(shown, 1):
        by_ranks = [f"[{ranks}] {text}" for ranks, text in variable.values.items()]
        details = [variable.value, *by_ranks, variable.note]
        lines[index] += "".join(f"\n    {plain(line, 300)}" for line in details if line)
    return "\n".join([*lines, *notes])
