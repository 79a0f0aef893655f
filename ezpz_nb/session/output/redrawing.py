"""Finds blocks of lines that a program erases and draws again, as Rich does with its bars and spinners."""

from __future__ import annotations

import re
from dataclasses import dataclass

_MAX_HEIGHT = 100
_MAX_CHARACTERS = 100_000
# A terminal's control sequences for the cursor.
_HIDE = "\x1b[?25l"
_SHOW = "\x1b[?25h"
_HOME = "\x1b[H"
_UP = "\x1b[1A"
_ERASE_ABOVE = r"(?:\x1b\[1A\x1b\[2K)"
# Matches one of: hide the cursor; go home; erase this line and some above it; show the cursor. The last
# takes with it the erasure that follows when a block is to vanish at its end.
_CONTROL = re.compile(
    rf"(\x1b\[\?25l|\x1b\[H|\r\x1b\[2K{_ERASE_ABOVE}*|\x1b\[\?25h(?:\x1b\[\?1049l|\r{_ERASE_ABOVE}+)?)"
)
_OTHER_SCREEN = "\x1b[?1049h"


@dataclass(frozen=True)
class Bar:
    """The present text of a progress bar, or of any block that is being redrawn."""

    text: str
    done: bool = False


class Redrawing:
    """Follows one stream, and tells a redrawn block from ordinary text.

    Lines that are printed above the block count as part of it, until the next erasure stops short of them.
    This relies on a control sequence arriving whole, as it does from one write.
    """

    def __init__(self) -> None:
        self._block: str | None = None  # what has been written since the last erasure
        self._hidden = False  # whether the cursor is hidden
        self._erased = False  # whether the block has been erased at least once
        self._drawn = False  # whether a `Bar` has been given for it

    def feed(self, text: str) -> list[str | Bar]:
        """Return a `Bar` for each new state of the block, and the text that is no part of it."""
        if self._block is None and "\x1b[" not in text:
            return [text]
        found: list[str | Bar] = []
        for index, part in enumerate(_CONTROL.split(text.replace(_OTHER_SCREEN, ""))):
            is_control = index % 2 == 1
            if is_control:
                found += self._apply_control(part)
            elif self._block is None:
                found.append(part)
            else:
                self._block += part
        found += self._draw()
        return [part for part in found if part]

    def _apply_control(self, control: str) -> list[str | Bar]:
        block = self._block or ""
        if control == _HIDE:
            # The bar is given at once, even if empty, so that it has the same place in every rank's output.
            self._block = block
            self._hidden = True
            self._drawn = True
            return [Bar(_as_seen(block))]
        if control == _SHOW and self._erased:
            self._end()
            return [Bar(_as_seen(block), done=True)]
        if control == _SHOW:  # it was never redrawn, so it is ordinary text
            return [*self._end(), block]
        if control.startswith(_SHOW):  # the block vanishes
            left_standing = _erase(block.removesuffix("\n"), control.count(_UP))
            return [*self._end(), left_standing]
        if control == _HOME and not self._hidden:
            return []
        self._block = ""
        self._erased = True
        if control == _HOME:
            return []
        return [_erase(block, control.count(_UP) + 1)]

    def _draw(self) -> list[str | Bar]:
        block = self._block
        if block is None:
            return []
        if block.endswith("\n") and not self._hidden:  # nothing says that more erasures will come
            return [*self._end(), block]
        # The top of a block that is too large to be redrawn is given as ordinary text.
        top = ""
        if block.count("\n") >= _MAX_HEIGHT:
            top = block.rsplit("\n", _MAX_HEIGHT)[0] + "\n"
        if len(block) - len(top) > _MAX_CHARACTERS:
            top = block
        self._block = block[len(top) :]
        if not self._block and not self._drawn:
            return [top]
        self._drawn = True
        return [top, Bar(_as_seen(self._block))]

    def _end(self) -> list[Bar]:
        """Forget the block. If it has been drawn, return the `Bar` that erases it."""
        was_drawn = self._drawn
        self._block = None
        self._hidden = False
        self._erased = False
        self._drawn = False
        return [Bar("", done=True)] if was_drawn else []


def last_written(line: str) -> str:
    """What shows of a line that carriage returns have overwritten."""
    return line.rstrip("\r").rpartition("\r")[2]


def _as_seen(block: str) -> str:
    return "\n".join(map(last_written, block.split("\n"))).rstrip()


def _erase(block: str, height: int) -> str:
    """Return what is left above the last `height` lines. A height of 0 stands for the whole screen."""
    lines = block.split("\n")
    if not height:
        return ""
    # If something else has printed whole lines below the block, a terminal would erase those. Return all.
    if len(lines) > height and not lines[-1]:
        return block
    return "".join(line + "\n" for line in lines[:-height])
