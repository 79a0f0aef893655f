"""What happened to a cluster, and what recovery decided, for `%ezpz_cluster logs`."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.system.files import read_if_present, write_private

Kind = Literal["cluster", "cell", "fault", "recovery", "death"]
MAX_ENTRIES = 200  # of each kind, so that a day of good cells pushes out neither the start nor a fault
_END_CHARACTERS = 2000  # a long text is cut down to so many at each end
EARLIER_CHARACTERS = 500_000  # the limit on what earlier kernels and caretakers have logged
_FILE = "events.json"
_WRITE_AFTER_SECONDS = 0.5


@dataclass
class _Entry:
    number: int
    time: float
    kind: Kind
    text: str
    ranks: set[int]

    def __str__(self) -> str:
        text = f"{name_ranks(self.ranks)}: {self.text}" if self.ranks else self.text
        when = datetime.fromtimestamp(self.time).isoformat(" ", "milliseconds")
        return f"{when}  {self.kind:<8}  {text}".replace("\n", "\n    ")


class EventLog:
    def __init__(self) -> None:
        self._entries: dict[Kind, deque[_Entry]] = defaultdict(lambda: deque(maxlen=MAX_ENTRIES))
        self._last = _Entry(0, 0, "cluster", "", set())
        self._lock = threading.Lock()
        self._earlier = ""  # the events of earlier kernels and caretakers
        self._written = ""  # the text that this process last wrote to the copy
        self._folder: Path | None = None
        self._writing = threading.Lock()
        self._write_at = 0.0

    def copy_to(self, folder: Path | None) -> None:
        """Write a copy to this folder from now on, for the next kernel or caretaker."""
        self._folder = folder
        self.write()

    def inherit(self, folder: Path) -> None:
        """Begin with the folder's copy, without the part that this process wrote itself."""
        with contextlib.suppress(OSError, ValueError):
            copy = (read_if_present(folder / _FILE) or {}).get("text", "")
            text = self._earlier + copy.removeprefix(self._written)
            if len(text) > EARLIER_CHARACTERS:
                text = "(older events are left out)\n" + text[-EARLIER_CHARACTERS:].partition("\n")[2]
            self._earlier = text

    def write(self) -> None:
        """Write the copy. An error, such as a full disk, is ignored."""
        with self._writing, contextlib.suppress(OSError):
            if self._folder:
                text = f"{self.text()}\n"
                write_private(self._folder / _FILE, {"text": text})
                self._written = text

    def add(self, kind: Kind, text: str, ranks: Iterable[int] = ()) -> None:
        ranks = set(ranks)
        if len(text) > 2 * _END_CHARACTERS:
            text = f"{text[:_END_CHARACTERS]} [...] {text[-_END_CHARACTERS:]}"
        with self._lock:
            last = self._last
            is_repeat = last.kind == kind and last.text == text
            if is_repeat and not ranks <= last.ranks:  # the same event on many ranks makes one entry
                last.ranks |= ranks
            else:
                self._last = _Entry(last.number + 1, time.time(), kind, text, ranks)
                self._entries[kind].append(self._last)
            self._write_soon()

    def _write_soon(self) -> None:
        """Write from another thread, since the owner's thread must not wait for a shared disk."""
        if self._folder and time.monotonic() >= self._write_at:
            self._write_at = time.monotonic() + _WRITE_AFTER_SECONDS
            timer = threading.Timer(_WRITE_AFTER_SECONDS, self.write)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is ending, or may start no more threads
                timer.start()

    def text(self) -> str:
        with self._lock:
            entries = [entry for of_one_kind in self._entries.values() for entry in of_one_kind]
            entries.sort(key=lambda entry: entry.number)
            lines = [str(entry) for entry in entries]
            if dropped := self._last.number - len(entries):
                lines.insert(0, f"({dropped:,} older events are left out)")
            return self._earlier + "\n".join(lines)
