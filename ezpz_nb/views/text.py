"""Formats numbers and ranks, and escapes the user's text for terminals, HTML, Markdown and CSV."""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb.protocol.ranks import format_ranks, name_ranks

# All of these are legible on white and on black.
GREY = "#7c828c"
RED = "#e5484d"
COLOURS = ("#2f7ed8", "#e8710a", "#1e9e62", "#b05be0", "#0fa3b1", "#d6508f", "#9a8b10", GREY)  # one a run

_RANKS_WIDTH = 40
# Markdown's punctuation, an underscore that is not inside a word, and the colon of a URL.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def format_number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NaN"
    if abs(value) < 1e15 and value == int(value):
        return str(int(value))
    if 10**digits - 0.5 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def format_count(value: float) -> str:
    """Return `1.23 G` for 1,230,000,000."""
    for power, unit in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(value) >= 0.9995 * 10**power:
            return f"{format_number(value / 10**power, 3)} {unit}"
    return format_number(value, 3)


def format_bytes(value: float) -> str:
    text = format_count(value)
    return text + ("B" if text[-1].isalpha() else " B")


def format_seconds(value: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if abs(value) >= 0.9995 * scale:
            return f"{format_number(value / scale, 3)} {unit}"
    return f"{format_number(value * 1e6, 3)} µs" if value else "0"


def name_ranks_briefly(ranks: Collection[int]) -> str:
    """Return `ranks 0,2-3`, or `512 ranks: 0,2,4,…` where the list would be long."""
    listed = format_ranks(ranks)
    if len(listed) <= _RANKS_WIDTH:
        return name_ranks(ranks)
    beginning, _, _ = listed[:_RANKS_WIDTH].rpartition(",")
    return f"{len(ranks):,} ranks: {beginning},…"


def format_rank_groups(groups: Sequence[Sequence[int]]) -> str:
    """Return `0,2-3 | 1`."""
    named = [format_ranks(each, 6) for each in groups[:4]]
    if len(groups) > 4:
        named.append(f"{len(groups) - 4} more")
    return " | ".join(named)


def name_values(values: Iterable[float]) -> str:
    """Return `NaN or inf`, for values that are not finite."""
    found = set(map(format_number, values))
    return " or ".join(name for name in ("NaN", "inf", "-inf") if name in found)


def describe_flag(flag: Mapping[str, Any]) -> str:
    """Return `NaN first at step 12, logged by ranks 0-3`."""
    times = f" ({flag['count']} in all)" if flag["count"] > 1 else ""
    drawn = f", drawn at {flag['x']}" if flag.get("x", flag["step"]) != flag["step"] else ""
    return f"{flag['values']} first at step {flag['step']}{drawn}, logged by {flag['logged_by']}{times}"


def plain(text: object, limit: int | None = None) -> str:
    """Return one line with its control characters escaped, shortened in the middle to `limit`."""
    line = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))
    if limit is None or len(line) <= limit:
        return line
    head = limit // 2
    tail = (limit - 1) // 2
    return f"{line[:head]}…{line[len(line) - tail :]}"


def escape_html(text: object, limit: int | None = None) -> str:
    return html.escape(plain(text, limit))


def escape_markdown(text: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", plain(text))


def escape_csv(text: str) -> str:
    """Stop a spreadsheet from running a name as a formula."""
    line = plain(text)
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line


def file_stem(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=-]+", "_", text).strip("._=-")[:80] or "unnamed"


def numbered_names(stem: str) -> Iterator[str]:
    """Yield `stem`, `stem-2`, `stem-3` and so on, from which to pick a name that is free."""
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


def join_nonempty(separator: str, parts: Iterable[str]) -> str:
    return separator.join(part for part in parts if part)


def text_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Align columns; the first `left` of them to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
