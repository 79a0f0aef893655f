"""What a kept cluster's rank has sent of its cell's output, until a kernel says that it has shown it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from ezpz_nb.protocol.events import OUTPUT, Event, Resuming, Text

_MOST_CHARACTERS = 1 << 23


def _size(event: Event) -> int:
    return len(event.text) + 100 if isinstance(event, Text) else len(str(event))


class Backlog:
    def __init__(self, cell: int = 0, is_kept: bool = False) -> None:
        self.is_open = is_kept  # until the cell's end has been shown
        self._cell = cell
        self._events: deque[tuple[Event, int]] = deque()
        self._first = self._shown = self._size = 0  # the first two count events from the cell's beginning

    def add(self, events: Iterable[Event]) -> None:
        for event in events if self.is_open else ():
            if isinstance(event, OUTPUT):
                self._events.append((event, size := _size(event)))
                self._size += size
        while self._size > _MOST_CHARACTERS:
            self._drop_first()

    def note_shown(self, cell: int, count: int | None) -> None:
        if cell == self._cell:
            self._shown = self._first + len(self._events) if count is None else count
            self.is_open = self.is_open and count is not None
            while self._events and self._first < self._shown:
                self._drop_first()

    def repeat(self) -> list[Event]:
        heading = Resuming(self._cell, self._first, overflowed=self._first > self._shown)
        return [heading, *(event for event, _ in self._events)]

    def _drop_first(self) -> None:
        self._size -= self._events.popleft()[1]
        self._first += 1
