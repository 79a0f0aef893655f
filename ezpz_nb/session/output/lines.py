"""Splits one stream of one rank into lines and progress bars, as a terminal would show it."""

from __future__ import annotations

import re

from ezpz_nb.session.output.redrawing import Bar, Redrawing, last_written
from ezpz_nb.views.text import join_nonempty

_MAX_PARTIAL = 10_000
# tqdm draws an inner bar by moving down, rewriting that line, and moving back up.
_INNER_BAR = re.compile(r"(\n+)\r([^\n]*?)((?:\x1b\[A)+)")
# What follows a bar may be its end, or the start of an inner bar. Only more text can tell.
_UNDECIDED = re.compile(r"\] *(\n+(?:\r[^\r\n]*)?)\Z")
# A line of tqdm's, which ends like `[00:01<00:01, 1.00it/s]`, and whatever was printed after it.
_TQDM = re.compile(r"(.*\[[\d:]+(?:<[\d:?]+)?, +[\d.?]+ ?\w*/\w+[^\]]*\]) *(.*)", re.DOTALL)


def _is_redrawn(partial_line: str) -> bool:
    return "\r" in partial_line[:-1]  # a \r at the very end may be half of a \r\n


class LineSplitter:
    def __init__(self) -> None:
        self._partial = ""  # the line that has no newline yet
        self._undecided = ""  # text after a bar that may be the start of an inner bar
        self._bar = ""  # the bar that is being redrawn
        self._inner: dict[int, str] = {}  # its inner bars, by how many lines below it they are
        self._redrawing = Redrawing()

    @property
    def has_partial(self) -> bool:
        """Whether `release` would give anything."""
        if self._undecided:
            return True
        return bool(self._partial) and not _is_redrawn(self._partial)

    def feed(self, text: str) -> list[str | Bar]:
        """Return bars, and text that ends with a newline unless a line is very long."""
        found: list[str | Bar] = []
        for part in self._redrawing.feed(text):
            if isinstance(part, Bar):
                found += self.release()
                found.append(part)
            else:
                found += self._feed(part)
        return found

    def _feed(self, text: str) -> list[str | Bar]:
        text = self._partial + self._undecided + text
        self._undecided = ""
        found: list[str | Bar] = []
        if "\x1b[A" in text:
            self._partial = ""
            end = 0
            for inner in _INNER_BAR.finditer(text):
                found += self._take_inner(text[end : inner.start()], inner)
                end = inner.end()
            text = self._partial + text[end:]
        ending = _UNDECIDED.search(text, max(0, len(text) - 2000)) if "\r" in text else None
        if ending:
            line_before = text[: ending.start()].rpartition("\n")[2]
            if "\r" in line_before:  # it is a bar
                self._undecided = ending[1]
                text = text[: ending.start(1)]
        return found + self._split(text)

    def release(self) -> list[str | Bar]:
        """Give up waiting for more. A bar that is being redrawn stays open."""
        found: list[str | Bar] = []
        if self._undecided:
            text = self._partial + self._undecided
            self._undecided = ""
            found = self._split(text)
        if self.has_partial:
            if line := self._partial.rstrip("\r"):
                found.append(line)
            self._partial = ""
        return found

    def _split(self, text: str) -> list[str | Bar]:
        if "\r\n" in text:
            text = re.sub(r"\r+\n", "\n", text)
        whole_lines, newline, self._partial = text.rpartition("\n")
        found: list[str | Bar] = []
        if "\r" in whole_lines:
            for line in whole_lines.split("\n"):
                if "\r" in line:
                    found += self._finish_redrawn(line)
                else:
                    found.append(line + "\n")
        elif newline:
            found.append(whole_lines + newline)
        if "\r" in self._partial:
            if self._bar or _is_redrawn(self._partial):
                ending = "\r" if self._partial.endswith("\r") else ""
                visible = last_written(self._partial)[-_MAX_PARTIAL:]
                self._partial = f"\r{visible}{ending}"
                found.append(self._draw(visible))
        elif len(self._partial) > _MAX_PARTIAL:
            found += self.release()
        return found

    def _take_inner(self, before: str, inner: re.Match[str]) -> list[str | Bar]:
        """Take an inner bar, after the text `before` it, which may end one outer bar and begin another."""
        newlines, content, moves_up = inner.groups()
        depth = moves_up.count("A")
        found = self._split(self._partial + before + newlines[depth:])
        earlier = self._inner.get(depth, "")
        self._inner[depth] = last_written(content).rstrip()
        if self._inner[depth] != earlier:
            found.append(self._draw(self._bar))
        return found

    def _draw(self, text: str) -> Bar:
        self._bar = text.rstrip()
        inner_bars = [self._inner[depth] for depth in sorted(self._inner)]
        return Bar(join_nonempty("\n", [self._bar, *inner_bars]))

    def _finish_redrawn(self, line: str) -> list[str | Bar]:
        """Take a whole line that has carriage returns in it."""
        visible = last_written(line)
        if bar := _TQDM.match(visible[:2000]):
            if rest := visible[bar.start(2) :]:  # something was printed after the bar, which goes on
                return [self._draw(bar[1]), rest + "\n"]
            self._bar = ""
            self._inner = {}
            return [Bar(bar[1], done=True)]
        if self._bar:  # the line was printed over the bar
            return [self._draw(""), visible + "\n"]
        return [visible + "\n"]
