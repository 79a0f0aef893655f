"""Finds the statements that the user has marked with the comment `# ezpz: allow-nan`."""

from __future__ import annotations

import contextlib
import linecache
import re
import tokenize
from types import FrameType

COMMENT = "# ezpz: allow-nan"
_PATTERN = re.compile(r"#\s*ezpz:\s*allow-nan\b")


class AllowedLines:
    def __init__(self) -> None:
        self._by_file: dict[str, set[int]] = {}

    def cover(self, frames: list[FrameType]) -> bool:
        """Whether any of these frames is in a marked statement."""
        for frame in frames:
            file = frame.f_code.co_filename
            if file not in self._by_file:
                self._by_file[file] = _marked_lines(linecache.getlines(file))
            if self._by_file[file] and frame.f_lineno in self._by_file[file]:
                return True
        return False


def _marked_lines(lines: list[str]) -> set[int]:
    """A statement that spans lines is marked by a comment on any of them."""
    marked: set[int] = set()
    if not any(map(_PATTERN.search, lines)):
        return marked
    first_line, is_marked = 0, False
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                is_marked = is_marked or bool(first_line and _PATTERN.search(token.string))
            elif token.type == tokenize.NEWLINE:
                if is_marked:
                    marked.update(range(first_line, token.start[0] + 1))
                first_line, is_marked = 0, False
            elif not first_line and token.string.strip():
                first_line = token.start[0]
    return marked
