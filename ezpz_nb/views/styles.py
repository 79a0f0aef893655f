"""Parts of our HTML views.

An untrusted notebook loses its style sheets, so a view's layout must come from its tags and inline styles.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

NO_MATH = (
    "tex2jax_ignore mathjax_ignore"  # classes that stop a `$` in the user's text from starting a formula
)


def framed(name: str, body: str) -> str:
    """Wrap a view. An export knows it for ours by its class `name`, which begins with `ezpz-`."""
    style = "font-size:13px;line-height:1.5;overflow-wrap:break-word"
    return f'<div class="{name} {NO_MATH}" style="{style}">{body}</div>'


def table_row(cells: Iterable[str]) -> str:
    style = "text-align:left;padding:2px .6em"
    return "<tr>" + "".join(f'<td style="{style}">{cell}</td>' for cell in cells) + "</tr>"


def table(headings: Sequence[str], rows: Iterable[str]) -> str:
    """It has only tags that nbconvert's own sanitizer allows, which `th` is not among."""
    head = table_row(f"<b>{heading}</b>" for heading in headings)
    return f'<table style="margin:0 0 .4em;font-size:13px">{head}{"".join(rows)}</table>'
