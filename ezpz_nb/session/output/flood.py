"""Keeps all of a cell's text, and puts it in a file once there is too much to show."""

from __future__ import annotations

from collections import Counter, deque
from pathlib import Path
from typing import TextIO

MAX_LINES = 2000
MAX_CHARACTERS = 200_000
_MAX_KEPT = 20_000  # a cell that keeps clearing its output never reaches the cap
_TAIL_LINES = 10
_TAIL_WIDTH = 500


class Allowance:
    """How much more text a rank, or the whole cell, may show."""

    def __init__(self) -> None:
        self.spent = False
        self._lines = self._characters = 0

    def split(self, text: str) -> tuple[str, str]:
        """Return the part of `text` that fits, and the rest."""
        end = 0 if self.spent else min(len(text), MAX_CHARACTERS - self._characters)
        lines_left = MAX_LINES - self._lines
        if end and text.count("\n", 0, end) >= lines_left:
            end = sum(len(line) + 1 for line in text[:end].split("\n", lines_left)[:lines_left])
        self._lines += text.count("\n", 0, end)
        self._characters += end
        self.spent = self.spent or end < len(text)
        return text[:end], text[end:]


class FloodLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None
        self.latest = ""
        self.tails: dict[int, deque[tuple[str, str]]] = {}  # the end of what was not shown, by rank
        self._kept: list[str] = []
        self._file: TextIO | None = None
        self._lines: Counter[int] = Counter()

    @property
    def line_count(self) -> int:
        return sum(self._lines.values())

    def record(self, rank: int, text: str) -> None:
        body = text[:-1] if text.endswith("\n") else text
        self._lines[rank] += body.count("\n") + 1
        label = f"[{rank}] "
        self._kept.append(label + body.replace("\n", "\n" + label) + "\n")
        if self._file or self.problem or len(self._kept) > _MAX_KEPT:
            self.spill()

    def hide(self, rank: int, stream: str, text: str) -> None:
        lines = [line[-_TAIL_WIDTH:] for line in text.rstrip("\n").rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]]
        self.tails.setdefault(rank, deque(maxlen=_TAIL_LINES)).extend((stream, line) for line in lines)
        self.latest = f"[{rank}] {lines[-1]}"

    def spill(self) -> None:
        kept, self._kept = self._kept, []
        try:
            if not self.problem:
                self._file = self._file or self.path.open("w", encoding="utf-8", errors="replace")
                self._file.writelines(kept)
                self._file.flush()
        except OSError as error:
            self.problem = str(error)

    def close(self) -> None:
        if self._file and not self.problem:
            self._file.close()
