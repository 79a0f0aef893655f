"""Finds blocks of lines that a program erases and draws again, as Rich does with its bars and spinners."""

from __future__ import annotations

import re
from dataclasses import dataclass

_MAX_HEIGHT = 100
_MAX_CHARACTERS = 100_000
_HIDE, _SHOW, _HOME, _UP = "\x1b[?25l", "\x1b[?25h", "\x1b[H", "\x1b[1A"
_ERASE_ABOVE = r"(?:\x1b\[1A\x1b\[2K)"
# A block that is to vanish at its end is erased just after the cursor comes back.
_CONTROL = re.compile(
    rf"(\x1b\[\?25l|\x1b\[H|\r\x1b\[2K{_ERASE_ABOVE}*|\x1b\[\?25h(?:\x1b\[\?1049l|\r{_ERASE_ABOVE}+)?)"
)
_OTHER_SCREEN = "\x1b[?1049h"


@dataclass(frozen=True)
class Bar:
    """The present look of what is being redrawn."""

    text: str
    done: bool = False


class Redrawing:
    """Lines printed above a block look like part of it, until the next erasure leaves them standing.

    It counts on a control sequence arriving whole, as it does from one write.
    """

    def __init__(self) -> None:
        self._block: str | None = None  # what has been written since the last erasure
        self._hidden = self._erased = self._drawn = False

    def feed(self, text: str) -> list[str | Bar]:
        """Return the block's looks, and the text that is no part of it."""
        if self._block is None and "\x1b[" not in text:
            return [text]
        found: list[str | Bar] = []
        for index, part in enumerate(_CONTROL.split(text.replace(_OTHER_SCREEN, ""))):
            if index % 2:
                found += self._obey(part)
            elif self._block is None:
                found.append(part)
            else:
                self._block += part
        return [part for part in (*found, *self._draw()) if part]

    def _obey(self, control: str) -> list[str | Bar]:
        block = self._block or ""
        if control == _HIDE:  # it takes its place at once, so that all ranks give it the same one
            self._block, self._hidden, self._drawn = block, True, True
            return [Bar(_as_seen(block))]
        if control == _SHOW and self._erased:
            self._end()
            return [Bar(_as_seen(block), done=True)]
        if control.startswith(_SHOW):
            kept = block if control == _SHOW else _erase(block.removesuffix("\n"), control.count(_UP))
            return [*self._end(), kept]
        if control == _HOME and not self._hidden:
            return []
        self._block, self._erased = "", True
        return [] if control == _HOME else [_erase(block, control.count(_UP) + 1)]

    def _draw(self) -> list[str | Bar]:
        block = self._block
        if block is None:
            return []
        if block.endswith("\n") and not self._hidden:  # nothing says that more erasures will come
            return [*self._end(), block]
        top = block.rsplit("\n", _MAX_HEIGHT)[0] + "\n" if block.count("\n") >= _MAX_HEIGHT else ""
        top = block if len(block) - len(top) > _MAX_CHARACTERS else top
        self._block = block = block[len(top) :]
        if not block and not self._drawn:
            return [top]
        self._drawn = True
        return [top, Bar(_as_seen(block))]

    def _end(self) -> list[Bar]:
        drawn, self._block = self._drawn, None
        self._hidden = self._erased = self._drawn = False
        return [Bar("", done=True)] if drawn else []


def _as_seen(block: str) -> str:
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in block.split("\n")).rstrip()


def _erase(block: str, height: int) -> str:
    """Return what is left above the last `height` lines. No lines stands for the whole screen."""
    lines = block.split("\n")
    if not height:
        return ""
    if len(lines) > height and not lines[-1]:  # others wrote below the block: a terminal would lose that
        return block
    return "".join(line + "\n" for line in lines[:-height])
