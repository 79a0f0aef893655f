"""Records all of a cell's text, and puts it in a file once there is too much to show."""

from __future__ import annotations

from collections import Counter, deque
from pathlib import Path
from typing import TextIO

MAX_LINES = 2000
MAX_CHARACTERS = 200_000
_MAX_BUFFERED = 20_000  # writes; a cell that clears its output again and again never reaches the caps above
_TAIL_LINES = 10
_TAIL_WIDTH = 500


class Allowance:
    """How much more text a rank, or the whole cell, may show."""

    def __init__(self) -> None:
        self.spent = False
        self._lines = 0
        self._characters = 0

    def split(self, text: str) -> tuple[str, str]:
        """Return the part of `text` that fits, and the rest."""
        end = 0 if self.spent else min(len(text), MAX_CHARACTERS - self._characters)
        lines_left = MAX_LINES - self._lines
        if end and text.count("\n", 0, end) >= lines_left:
            fitting = text[:end].split("\n", lines_left)[:lines_left]
            end = sum(len(line) + 1 for line in fitting)
        self._lines += text.count("\n", 0, end)
        self._characters += end
        self.spent = self.spent or end < len(text)
        return text[:end], text[end:]


class FloodLog:
    """A cell's text, labelled by rank. It stays in memory until `spill` is first called."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None
        self.latest = ""
        self.tails: dict[int, deque[tuple[str, str]]] = {}  # the end of what was not shown, by rank
        self._buffered: list[str] = []
        self._file: TextIO | None = None
        self._lines: Counter[int] = Counter()

    @property
    def line_count(self) -> int:
        return sum(self._lines.values())

    def record(self, rank: int, text: str) -> None:
        body = text.removesuffix("\n")
        self._lines[rank] += body.count("\n") + 1
        label = f"[{rank}] "
        self._buffered.append(label + body.replace("\n", "\n" + label) + "\n")
        if self._file or self.problem or len(self._buffered) > _MAX_BUFFERED:
            self.spill()

    def hide(self, rank: int, stream: str, text: str) -> None:
        """Note text that is not shown, so that its last lines can be shown when the cell ends."""
        last_lines = text.rstrip("\n").rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]
        lines = [line[-_TAIL_WIDTH:] for line in last_lines]
        self.tails.setdefault(rank, deque(maxlen=_TAIL_LINES)).extend((stream, line) for line in lines)
        self.latest = f"[{rank}] {lines[-1]}"

    def spill(self) -> None:
        buffered = self._buffered
        self._buffered = []
        try:
            if not self.problem:
                self._file = self._file or self.path.open("w", encoding="utf-8", errors="replace")
                self._file.writelines(buffered)
                self._file.flush()
        except OSError as error:
            self.problem = str(error)

    def close(self) -> None:
        if self._file and not self.problem:
            self._file.close()
