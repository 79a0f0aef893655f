"""Stores a cell's output until a kernel has shown it, so that a rank under --keep can send it again."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from ezpz_nb.protocol.events import OUTPUT, Event, Resuming, Text

_MAX_CHARACTERS = 1 << 23


def _size(event: Event) -> int:
    return len(event.text) + 100 if isinstance(event, Text) else len(str(event))


class Backlog:
    def __init__(self, cell: int = 0, is_kept: bool = False) -> None:
        self.is_open = is_kept  # becomes False once a kernel has shown the cell's end
        self._cell = cell
        self._events: deque[tuple[Event, int]] = deque()
        self._size = 0
        # Output events are numbered from the beginning of the cell.
        self._first = 0  # the number of the first one that is stored
        self._shown = 0  # how many a kernel has shown

    def add(self, events: Iterable[Event]) -> None:
        if self.is_open:
            for event in events:
                if isinstance(event, OUTPUT):
                    size = _size(event)
                    self._events.append((event, size))
                    self._size += size
        while self._size > _MAX_CHARACTERS:
            self._drop_first()

    def note_shown(self, cell: int, count: int | None) -> None:
        """Drop the first `count` events of the cell. None means that all were shown, and its end too."""
        if cell != self._cell:
            return
        if count is None:
            self._shown = self._first + len(self._events)
            self.is_open = False
        else:
            self._shown = count
        while self._events and self._first < self._shown:
            self._drop_first()

    def repeat(self) -> list[Event]:
        heading = Resuming(self._cell, self._first, overflowed=self._first > self._shown)
        return [heading, *(event for event, _ in self._events)]

    def _drop_first(self) -> None:
        self._size -= self._events.popleft()[1]
        self._first += 1
