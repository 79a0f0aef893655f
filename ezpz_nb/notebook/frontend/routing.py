"""Decides where a cell runs: `%%distributed`, `%%local` and automatic mode."""

from __future__ import annotations

import re
import traceback
from typing import Any

_OWN_MAGIC = re.compile(
    r"^\s*(?:[\w, ]+=\s*)?%(?:ezpz_\w+|distributed|(?:re)?load_ext\s+ezpz_nb)\b", re.MULTILINE
)
_DISTRIBUTED = re.compile(r"\s*%%distributed\b.*\n?")
_LOCAL = re.compile(r"\s*%%local\s*(?:#.*)?$", re.MULTILINE)


def in_place_of_magic(line: str, body: str) -> str:
    """Turn the magic's line into a comment, so that line numbers are those that the user sees."""
    return body if body.lstrip().startswith("%%") else f"# {line.strip()}\n{body}"


class Router:
    def __init__(self, shell: Any) -> None:
        self.automatic = False
        self._shell = shell

    def is_distributed(self, code: str) -> bool:
        if _DISTRIBUTED.match(code):
            return True
        return (
            self.automatic and bool(code.strip()) and not _LOCAL.match(code) and not _OWN_MAGIC.search(code)
        )

    def remote_code_start(self, code: str, cursor: int) -> int | None:
        """Return where the ranks' code begins, if the cursor is in it."""
        if magic := _DISTRIBUTED.match(code):
            return magic.end() if cursor >= magic.end() and magic[0].endswith("\n") else None
        if statement := re.search(r"(?:^|\n)\s*%distributed ([^\n]*)\Z", code[:cursor]):
            return statement.start(1)
        return 0 if self.is_distributed(code) and not code.lstrip().startswith("%") else None

    def transform(self, lines: list[str]) -> list[str]:
        """Act as one of IPython's input transformers."""
        if lines and _LOCAL.match(lines[0]):
            return in_place_of_magic(lines[0], "".join(lines[1:])).splitlines(keepends=True)
        code = "".join(lines)
        if self.automatic and not _DISTRIBUTED.match(code) and self.is_distributed(code) and self._is_typed():
            return ["%%ezpz_auto\n", *lines]
        return lines

    def _is_typed(self) -> bool:
        """Tell the user's cell from code that a magic runs, or that a front end sends unseen."""
        kernel = getattr(self._shell, "kernel", None)
        if kernel and kernel.get_parent("shell").get("content", {}).get("silent"):
            return False
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        return not callers & {"run_ast_nodes", "check_complete"}
