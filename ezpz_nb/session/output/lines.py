"""Splits one stream of one rank into lines and progress bars, as a terminal would show it."""

from __future__ import annotations

import re

from ezpz_nb.session.output.redrawing import Bar, Redrawing

_MAX_PARTIAL = 10_000
# tqdm draws an inner bar by moving down, rewriting that line, and moving back up.
_INNER_BAR = re.compile(r"(\n+)\r([^\n]*?)((?:\x1b\[A)+)")
# What follows a bar may be its end, or the start of an inner bar. Only more text can tell.
_UNDECIDED = re.compile(r"\] *(\n+(?:\r[^\r\n]*)?)\Z")
_TQDM = re.compile(r"(.*\[[\d:]+(?:<[\d:?]+)?, +[\d.?]+ ?\w*/\w+[^\]]*\]) *(.*)", re.DOTALL)


def _visible(line: str) -> str:
    return next((part for part in reversed(line.split("\r")) if part), "")


class LineSplitter:
    def __init__(self) -> None:
        self._partial = ""
        self._undecided = ""
        self._bar = ""
        self._inner: dict[int, str] = {}
        self._redrawing = Redrawing()

    @property
    def has_partial(self) -> bool:
        """Whether `release` would give anything."""
        return bool(self._undecided) or (bool(self._partial) and "\r" not in self._partial[:-1])

    def feed(self, text: str) -> list[str | Bar]:
        """Return bars, and text that ends with a newline unless a line is very long."""
        found: list[str | Bar] = []
        for part in self._redrawing.feed(text):
            found += [*self.release(), part] if isinstance(part, Bar) else self._feed(part)
        return found

    def _feed(self, text: str) -> list[str | Bar]:
        text, self._undecided = self._partial + self._undecided + text, ""
        found: list[str | Bar] = []
        if "\x1b[A" in text:
            self._partial, end = "", 0
            for inner in _INNER_BAR.finditer(text):
                found += self._take_inner(text[end : inner.start()], inner)
                end = inner.end()
            text = self._partial + text[end:]
        ending = _UNDECIDED.search(text, max(0, len(text) - 2000)) if "\r" in text else None
        if ending and "\r" in text[: ending.start()].rpartition("\n")[2]:
            text, self._undecided = text[: ending.start(1)], ending[1]
        return found + self._split(text)

    def release(self) -> list[str | Bar]:
        """Give up waiting for more. A bar that is being redrawn stays open."""
        undecided, self._undecided = self._undecided, ""
        found = self._split(self._partial + undecided) if undecided else []
        if self.has_partial:
            found += filter(None, [self._partial.rstrip("\r")])
            self._partial = ""
        return found

    def _split(self, text: str) -> list[str | Bar]:
        text = re.sub(r"\r+\n", "\n", text) if "\r\n" in text else text
        whole, newline, self._partial = text.rpartition("\n")
        found: list[str | Bar] = []
        if "\r" not in whole:
            found += [whole + newline] if newline else []
        else:
            for line in whole.split("\n"):
                found += self._finish_redrawn(line) if "\r" in line else [line + "\n"]
        if "\r" in self._partial:
            ending = "\r" if self._partial.endswith("\r") else ""
            visible = _visible(self._partial)[-_MAX_PARTIAL:]
            redrawn = self._bar or "\r" in self._partial[:-1]  # a last \r alone may be half of \r\n
            self._partial = f"\r{visible}{ending}" if redrawn else self._partial
            found += [self._draw(visible)] if redrawn else []
        elif len(self._partial) > _MAX_PARTIAL:
            found += self.release()
        return found

    def _take_inner(self, before: str, inner: re.Match[str]) -> list[str | Bar]:
        """What came before may have ended a bar, to which this one then does not belong."""
        depth = inner[3].count("A")
        found = self._split(self._partial + before + inner[1][depth:])
        earlier, self._inner[depth] = self._inner.get(depth, ""), _visible(inner[2]).rstrip()
        return [*found, self._draw(self._bar)] if self._inner[depth] != earlier else found

    def _draw(self, text: str) -> Bar:
        self._bar = text.rstrip()
        return Bar(
            "\n".join(filter(None, (self._bar, *(self._inner[depth] for depth in sorted(self._inner)))))
        )

    def _finish_redrawn(self, line: str) -> list[str | Bar]:
        visible = _visible(line)
        if bar := _TQDM.match(visible[:2000]):
            if rest := visible[bar.start(2) :]:  # something was printed after the bar, which goes on
                return [self._draw(bar[1]), rest + "\n"]
            self._bar, self._inner = "", {}
            return [Bar(bar[1], done=True)]
        return [*([self._draw("")] if self._bar else []), visible + "\n"]
