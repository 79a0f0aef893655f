"""Decides where a cell runs: `%%distributed`, `%%local` and automatic mode."""

from __future__ import annotations

import keyword
import re
import textwrap
import traceback
from collections.abc import Callable
from typing import Any

from ezpz_nb.notebook.frontend.placement import CellPlan, plan_cell
from ezpz_nb.notebook.frontend.starting_over import CellOrder
from ezpz_nb.protocol.errors import UsageError

_HEADING = r"((?:[^\S\n]*(?:#.*)?\n)*)[^\S\n]*"  # comments and blank lines
_DISTRIBUTED = re.compile(rf"{_HEADING}%%distributed\b.*\n?")
_LOCAL = re.compile(rf"{_HEADING}%%local\s*(?:#.*)?$", re.MULTILINE)
_EITHER = re.compile(rf"{_HEADING}%%(?:distributed|local)\b")
_TURNS_ON = re.compile(r"(?m)^\s*%ezpz_auto\s+on\b")
_REMOTE_LINE = re.compile(r"(?:^|\n)\s*(?:\w+ *= *)?%(?:distributed|ezpz_(?:inspect|pull|whos)) ([^\n]*)\Z")
# IPython wants a cell magic on the first line, so a heading travels in the body, with this line below it.
_BELOW_HEADING = "#ezpz_nb: the magic was here\n"


def in_place_of_magic(line: str, body: str) -> str:
    """Turn the magic's line into a comment, so that line numbers are those that the user sees."""
    heading = ""
    code = body
    if _BELOW_HEADING in body:
        heading, _, code = body.partition(_BELOW_HEADING)
    return code if code.lstrip().startswith("%%") else f"{heading}# {line.strip()}\n{code}"


def _magic_first(lines: list[str]) -> list[str]:
    """Move `%%distributed` or `%%local` above any comments that come before it."""
    code = "".join(lines)
    magic = _EITHER.match(code)
    if not magic or not magic[1]:
        return lines
    line, *body = textwrap.dedent(code[magic.end(1) :]).splitlines(keepends=True)
    return [line.lstrip(), *magic[1].splitlines(keepends=True), _BELOW_HEADING, *body]


def _is_name(word: str) -> bool:
    return word.isidentifier() and not keyword.iskeyword(word)


def _as_mixed_cell(plan: CellPlan) -> list[str]:
    """A cell for the notebook that sends the ranks their pieces. No line changes its number."""
    code = plan.wrapper
    for piece in plan.pieces:
        if piece.place == "notebook":
            code += piece.source
            continue
        ending = "" if piece is plan.pieces[-1] else "pass\n"  # only a cell's last value is shown
        source = "#\n" * (piece.line - 1) + piece.source + ending
        ranks = "0" if piece.place == "rank 0" else ""
        code += f"get_ipython().run_cell_magic('ezpz_auto', {ranks!r}, {source!r})"
        code += "\n" * piece.source.count("\n")
    return code.splitlines(keepends=True)


class Router:
    def __init__(self, shell: Any, on_switch: Callable[[], None]) -> None:
        self._on_switch = on_switch
        self.automatic = False
        self.order = CellOrder(shell)
        self._remark = ""
        self._shell = shell
        shell.input_transformers_cleanup.insert(0, self._preserve_blank_lines)

    def switch(self, on: bool) -> None:
        self.automatic = on
        if on:
            self.order.note_mode_on()
        self._on_switch()

    def _is_automatic(self, code: str) -> bool:
        return self.automatic and bool(code.strip()) and not _EITHER.match(code)

    def place(self, code: str) -> str | None:
        """Where automatic mode would run this cell, as the page labels it; None if the mode has no say."""
        if not self._is_automatic(code):
            return None
        plan = plan_cell(code)
        if plan.refusal:
            return "refused"
        return " and ".join(sorted(plan.places)) or None

    def say_remark(self, *_: object) -> None:
        """Print what `transform` had to say. That may be called twice for a cell, so it cannot print."""
        if self._remark:
            print(self._remark, end="")
            self._remark = ""

    def remote_code_start(self, code: str, cursor: int) -> int | None:
        """Return where the ranks' code begins, if the cursor is in it."""
        if magic := _DISTRIBUTED.match(code):
            return magic.end() if cursor >= magic.end() and magic[0].endswith("\n") else None
        if statement := _REMOTE_LINE.search(code[:cursor]):
            return statement.start(1)
        above, _, line = code[:cursor].rpartition("\n")
        if not self._is_automatic(code) or code.lstrip().startswith("%%") or line.lstrip().startswith("%"):
            return None
        names = ", ".join(filter(_is_name, re.findall(r"\w+", line)))  # the line itself is unfinished
        last_piece = plan_cell(f"{above}\n({names})").pieces[-1]
        return 0 if last_piece.place == "ranks" else None

    def transform(self, lines: list[str]) -> list[str]:
        """Act as one of IPython's input transformers."""
        lines = _magic_first(lines)
        code = "".join(lines)
        is_typed = self._is_typed()
        if is_typed and self.automatic and self.order.starts_over(code) and not _TURNS_ON.search(code):
            self.switch(False)
            self._remark = "The notebook starts over, so automatic mode is off until %ezpz_auto on.\n"
        if lines and _LOCAL.match(lines[0]):
            self.order.note_in_notebook("".join(lines[1:]), self.automatic)
            return in_place_of_magic(lines[0], "".join(lines[1:])).splitlines(keepends=True)
        if not is_typed or _EITHER.match(code):
            return lines
        if not self._is_automatic(code) or self.order.is_above(code):
            self.order.note_in_notebook(code, self.automatic)
            if self._is_automatic(code) and "ranks" in plan_cell(code).places:
                self._remark = (
                    "This cell runs in the notebook, as it did before %ezpz_auto on. "
                    "Begin it with %%distributed to run it on the ranks.\n"
                )
            return lines
        plan = plan_cell(code)
        if plan.refusal:
            raise UsageError(plan.refusal)
        self._remark = plan.remark
        for piece in plan.pieces:
            if piece.place == "notebook":
                self.order.note_in_notebook(piece.source, is_automatic=True)
            else:
                self.order.note_on_ranks(piece.source)
        if plan.places == {"ranks"}:
            return ["%%ezpz_auto\n", *lines]
        return lines if plan.places <= {"notebook"} else _as_mixed_cell(plan)

    def _preserve_blank_lines(self, lines: list[str]) -> list[str]:
        """IPython drops those at a cell's top, which would shift line numbers. A comment holds them."""
        if not lines or not lines[0].isspace():
            return lines
        code = "".join(lines)
        is_plain = not code.lstrip().startswith(("%%", ">>>", "In ["))  # these count only at the very top
        is_routed = _EITHER.match(code) or (is_plain and self._is_automatic(code) and self._is_typed())
        if not is_routed:
            return lines
        first = next(line for line in lines if line.strip())
        indent = first.removesuffix(first.lstrip())
        return [f"{indent}#\n", *lines[1:]]

    def _is_typed(self) -> bool:
        """Tell the user's cell from code that a magic runs, or that a front end sends unseen."""
        kernel = getattr(self._shell, "kernel", None)
        if kernel and kernel.get_parent("shell").get("content", {}).get("silent"):
            return False
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        return not callers & {"run_ast_nodes", "check_complete"}
