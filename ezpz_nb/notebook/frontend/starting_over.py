"""Recognises the cells that stand above `%ezpz_auto on`, when they are run again while the mode is on.

A Run All that fails never reaches `%ezpz_auto off`, so the next one begins in automatic mode. A kernel is
not told where a cell stands. It knows only which cells it ran before the mode was turned on.
"""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from ezpz_nb.notebook.cell_names import assigned_names
from ezpz_nb.notebook.frontend.placement import FILE
from ezpz_nb.protocol.errors import UsageError

_LOADS = re.compile(r"(?m)^\s*%(?:re)?load_ext\s+ezpz_nb\b")
_STARTS = re.compile(r"(?m)^\s*%ezpz_cluster\s*(?:$|#|-|start\b)")
_LITERAL = re.compile(r"""#.*|"[^"]*"|'[^']*'|-?\b\d[\w.]*(?:-\d+)?|\bTrue\b|\bFalse\b|\bNone\b|\s""")


class _Cell(NamedTuple):
    identity: str | None  # from the front end, if it gives one
    lines: frozenset[str]  # without their values, which the user may have changed since

    @classmethod
    def of(cls, code: str, identity: str | None = None) -> _Cell:
        lines = [line for line in code.splitlines() if not line.startswith(("import ", "from "))]
        stripped = frozenset(_LITERAL.sub("", line) for line in lines)
        return cls(identity, stripped - {""})

    def is_same(self, other: _Cell) -> bool:
        if self.identity and other.identity:
            return self.identity == other.identity
        return len(self.lines & other.lines) > max(len(self.lines), len(other.lines)) / 2


class CellOrder:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._in_notebook = {_Cell.of(code) for code in shell.history_manager.input_hist_raw}
        self._on_ranks: set[_Cell] = set()
        self._has_failed = False  # whether a cell has failed since the mode was turned on
        self._sent: list[str] = []  # the cells sent to the ranks since the latest failure
        self._stale_names: set[str] = set()  # the names that a misplaced cell may have set on the ranks

    def note_mode_on(self) -> None:
        self._has_failed = False
        self._sent = []

    def note_end(self, result: Any) -> None:
        if result and not result.success:
            self._has_failed = True
            self._sent = []

    def note_in_notebook(self, code: str, is_automatic: bool) -> None:
        if not is_automatic:
            self._in_notebook.add(self._cell(code))
        if self._stale_names:
            self._stale_names -= _assigned(code)

    def note_on_ranks(self, code: str) -> None:
        self._on_ranks.add(self._cell(code))
        self._sent = [*self._sent[-20:], code]

    def is_above(self, code: str) -> bool:
        """Whether this cell seems to stand above `%ezpz_auto on`."""
        cell = self._cell(code)
        has_run_here = self._has_failed and any(map(cell.is_same, self._in_notebook))
        return has_run_here and not any(map(cell.is_same, self._on_ranks))

    def starts_over(self, code: str) -> bool:
        """Whether this is the notebook's set-up cell. The cells just before it may have been misplaced."""
        is_first_start = _STARTS.search(code) and self.is_above(code)
        if not _LOADS.search(code) and not is_first_start:
            return False
        self._stale_names = {name for each in self._sent for name in _assigned(each)}
        return True

    def check_push(self, names: list[str]) -> None:
        if stale := [name for name in names if name in self._stale_names]:
            self._stale_names -= set(stale)
            raise UsageError(
                f"Automatic mode was still on, and set `{stale[0]}` on the ranks, so the notebook's value "
                "may be older. Nothing was pushed. Run the cell that sets it again, and then push."
            )

    def _cell(self, code: str) -> _Cell:
        kernel = getattr(self._shell, "kernel", None)
        metadata = kernel.get_parent("shell").get("metadata", {}) if kernel else {}
        return _Cell.of(code, metadata.get("cellId"))


def _assigned(code: str) -> set[str]:
    try:
        return assigned_names(ast.parse(TransformerManager().transform_cell(code), FILE))
    except (SyntaxError, ValueError):
        return set()
