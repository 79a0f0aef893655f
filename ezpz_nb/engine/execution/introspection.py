"""Completion and help from a rank's own objects."""

from __future__ import annotations

from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.utils.tokenutil import token_at_cursor

from ezpz_nb.protocol.replies import Completions


def complete(shell: Any, code: str, cursor: int) -> Completions:
    with provisionalcompleter():
        found = list(rectify_completions(code, shell.Completer.completions(code, cursor)))
    start, end = (found[0].start, found[0].end) if found else (cursor, cursor)
    return {"matches": [item.text for item in found], "start": start, "end": end}


def inspect(shell: Any, code: str, cursor: int, detail: int) -> dict[str, str]:
    try:
        bundle = shell.object_inspect_mime(token_at_cursor(code, cursor), detail_level=detail)
    except KeyError:
        return {}
    return {"text/plain": bundle["text/plain"]}
