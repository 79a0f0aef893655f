"""Decides where a cell runs: `%%distributed`, `%%local` and automatic mode."""

from __future__ import annotations

import re
import textwrap
import traceback
from typing import Any

_OWN_MAGIC = re.compile(
    r"^\s*(?:[\w, ]+=\s*)?%(?:ezpz_\w+|distributed|(?:re)?load_ext\s+ezpz_nb)\b", re.MULTILINE
)
_HEADING = r"((?:[^\S\n]*(?:#.*)?\n)*)[^\S\n]*"  # comments and blank lines
_DISTRIBUTED = re.compile(rf"{_HEADING}%%distributed\b.*\n?")
_LOCAL = re.compile(rf"{_HEADING}%%local\s*(?:#.*)?$", re.MULTILINE)
_EITHER = re.compile(rf"{_HEADING}%%(?:distributed|local)\b")
# IPython wants a cell magic on the first line, so a heading travels in the body, with this line below it.
_BELOW_HEADING = "#ezpz_nb: the magic was here\n"


def in_place_of_magic(line: str, body: str) -> str:
    """Turn the magic's line into a comment, so that line numbers are those that the user sees."""
    heading, _, code = body.partition(_BELOW_HEADING) if _BELOW_HEADING in body else ("", "", body)
    return code if code.lstrip().startswith("%%") else f"{heading}# {line.strip()}\n{code}"


def _magic_first(lines: list[str]) -> list[str]:
    magic = _EITHER.match(code := "".join(lines))
    if not magic or not magic[1]:
        return lines
    line, *body = textwrap.dedent(code[magic.end(1) :]).splitlines(keepends=True)
    return [line.lstrip(), *magic[1].splitlines(keepends=True), _BELOW_HEADING, *body]


class Router:
    def __init__(self, shell: Any) -> None:
        self.automatic = False
        self._shell = shell
        shell.input_transformers_cleanup.insert(0, self._keep_blank_lines)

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
        lines = _magic_first(lines)
        if lines and _LOCAL.match(lines[0]):
            return in_place_of_magic(lines[0], "".join(lines[1:])).splitlines(keepends=True)
        code = "".join(lines)
        if self.automatic and not _DISTRIBUTED.match(code) and self.is_distributed(code) and self._is_typed():
            return ["%%ezpz_auto\n", *lines]
        return lines

    def _keep_blank_lines(self, lines: list[str]) -> list[str]:
        """IPython drops those at a cell's top, which would shift line numbers. A comment holds them."""
        if not lines or not lines[0].isspace():
            return lines
        code = "".join(lines)
        is_plain = not code.lstrip().startswith(("%%", ">>>", "In ["))  # these count only at the very top
        if not _EITHER.match(code) and not (is_plain and self.is_distributed(code) and self._is_typed()):
            return lines
        first = next(line for line in lines if line.strip())
        return [first[: -len(first.lstrip())] + "#\n", *lines[1:]]

    def _is_typed(self) -> bool:
        """Tell the user's cell from code that a magic runs, or that a front end sends unseen."""
        kernel = getattr(self._shell, "kernel", None)
        if kernel and kernel.get_parent("shell").get("content", {}).get("silent"):
            return False
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        return not callers & {"run_ast_nodes", "check_complete"}
