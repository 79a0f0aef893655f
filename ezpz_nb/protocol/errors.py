"""The errors that users see. Each message says what happened, where, and what to do."""

from __future__ import annotations


class EzpzError(RuntimeError):
    """Base of every error that ezpz_nb raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[39m: {self}"]


class UsageError(EzpzError, ValueError):
    """A request was refused, and nothing was changed."""


class StartError(EzpzError):
    """The ranks could not be started."""


class CellError(EzpzError):
    """A cell failed. `ranks` are the ranks with the first cause, `ename` and `evalue` their exception."""

    def __init__(
        self, message: str, ranks: tuple[int, ...] = (), ename: str = "", evalue: str = "", report: str = ""
    ) -> None:
        super().__init__(message)
        self.ranks = ranks
        self.ename = ename
        self.evalue = evalue
        self.report = report

    def _render_traceback_(self) -> list[str]:
        return self.report.split("\n") if self.report else super()._render_traceback_()


class CellInterrupted(CellError):
    """Stop or a time-out ended the cell."""


class RankDied(CellError):
    """A rank's process ended."""
