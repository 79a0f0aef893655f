"""Stores the output and error of a kept cluster's cell while no kernel is attached, for the next kernel."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from pathlib import Path

from ezpz_nb.protocol import errors
from ezpz_nb.session.output.target import Output
from ezpz_nb.system.files import read_if_present, write_private

_SHOWN_LINES = 60


class Unattended(Output):
    """Errors in writing are ignored, because a full disk must not end the cell."""

    def __init__(self, folder: Path) -> None:
        self._text = folder / "unattended.log"
        self._error = folder / "unattended-error.json"

    def move_to(self, folder: Path) -> None:
        """The ranks have been replaced, and the next kernel looks in the folder of the new ones."""
        text, self._text = self._text, folder / self._text.name
        self._error = folder / self._error.name
        with contextlib.suppress(OSError):
            text.rename(self._text)

    def write(self, text: str, stream: str = "stdout") -> None:
        with contextlib.suppress(OSError), self._text.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def store_interrupt(self, outcome: object) -> None:
        if isinstance(outcome, errors.CellInterrupted):
            self.write(f"{outcome}\n")
            self.store_error(outcome)

    def store_error(self, error: errors.CellError) -> None:
        with contextlib.suppress(OSError):
            write_private(self._error, {"kind": type(error).__name__, "message": str(error), **vars(error)})

    def take_error(self) -> errors.CellError | None:
        fields = read_if_present(self._error)
        if not fields:
            return None
        self._error.unlink()
        error_class = getattr(errors, fields.pop("kind"))
        fields["ranks"] = tuple(fields["ranks"])
        return error_class(**fields)

    def take_text(self) -> str:
        """Return the end of what has not been shown yet."""
        if not self._text.exists():
            return ""
        path = self._text.rename(self._text.with_name(f"unattended-{time.strftime('%Y-%m-%d-%H%M%S')}.log"))
        with path.open(encoding="utf-8", errors="replace") as file:
            numbered = deque(enumerate(file), _SHOWN_LINES)
        left_out = numbered[0][0] if numbered else 0
        heading = "While no kernel was attached, and just before"
        if left_out:
            heading += f" ({left_out} earlier lines are in {path})"
        return f"{heading}:\n" + "".join(line for _, line in numbered)
