"""Records all of a cell's text, and puts it in a file once there is too much to show."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from typing import TextIO

MAX_LINES = 2000
MAX_CHARACTERS = 200_000
_MAX_BUFFERED = 20_000  # writes; a cell that clears its output again and again never reaches the caps above
_TAIL_LINES = 10
_TAIL_WIDTH = 500


class Allowance:
    """How much more text a rank, or the whole cell, may show."""

    def __init__(self, has_limit: bool = True) -> None:
        self._has_limit = has_limit
        self.spent = False
        self._lines = 0
        self._characters = 0

    def split(self, text: str) -> tuple[str, str]:
        """Return the part of `text` that fits, and the rest."""
        if not self._has_limit:
            return text, ""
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
        self.line_count = 0
        self.tails: dict[int, deque[tuple[str, str]]] = {}  # the end of what was not shown, by rank
        self._buffered: list[str] = []
        self._file: TextIO | None = None
        self._unfinished: dict[tuple[int, str], str] = {}  # lines with no newline yet, by rank and stream
        self._unfinished_tails: dict[int, str] = {}  # by rank: the stream whose line ends its tail, likewise

    def record(self, rank: int, stream: str, text: str) -> None:
        text = self._unfinished.pop((rank, stream), "") + text
        whole_lines, newline, rest = text.rpartition("\n")
        if newline:
            self._write(rank, whole_lines)
        if len(rest) > MAX_CHARACTERS:  # a line that never ends must not fill the memory
            self._write(rank, rest)
        elif rest:
            self._unfinished[rank, stream] = rest

    def end_lines(self) -> None:
        """Record the lines that never got their newline."""
        for (rank, _), line in self._unfinished.items():
            self._write(rank, line)
        self._unfinished.clear()

    def _write(self, rank: int, body: str) -> None:
        self.line_count += body.count("\n") + 1
        label = f"[{rank}] "
        self._buffered.append(label + body.replace("\n", "\n" + label) + "\n")
        if self._file or self.problem or len(self._buffered) > _MAX_BUFFERED:
            self.spill()

    def hide(self, rank: int, stream: str, text: str) -> None:
        """Note text that is not shown, so that its last lines can be shown when the cell ends."""
        tail = self.tails.setdefault(rank, deque(maxlen=_TAIL_LINES))
        if self._unfinished_tails.pop(rank, None) == stream:
            _, beginning = tail.pop()
            text = beginning + text
        if not text.endswith("\n"):
            self._unfinished_tails[rank] = stream
        last_lines = text.rstrip("\n").rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]
        lines = [line[-_TAIL_WIDTH:] for line in last_lines]
        tail.extend((stream, line) for line in lines)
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
