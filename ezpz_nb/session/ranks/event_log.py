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
_END_CHARACTERS = 2000  # that are kept of each end of a long text
EARLIER_CHARACTERS = 500_000  # that are kept of what earlier kernels and caretakers logged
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
        self._earlier = self._written = ""
        self._folder: Path | None = None
        self._writing, self._write_at = threading.Lock(), 0.0

    def keep_in(self, folder: Path | None) -> None:
        """Keep a copy there from now on, for whoever has the cluster next."""
        self._folder = folder
        self.write()

    def inherit(self, folder: Path) -> None:
        """Begin with the copy that is there, less what we wrote in it ourselves."""
        with contextlib.suppress(OSError, ValueError):
            copy = (read_if_present(folder / _FILE) or {}).get("text", "")
            text = self._earlier + copy.removeprefix(self._written)
            if len(text) > EARLIER_CHARACTERS:
                text = "(older events are left out)\n" + text[-EARLIER_CHARACTERS:].partition("\n")[2]
            self._earlier = text

    def write(self) -> None:
        """A full disk costs the copy, and nothing else."""
        with self._writing, contextlib.suppress(OSError):
            if self._folder:
                write_private(self._folder / _FILE, {"text": (text := f"{self.text()}\n")})
                self._written = text

    def add(self, kind: Kind, text: str, ranks: Iterable[int] = ()) -> None:
        ranks = set(ranks)
        if len(text) > 2 * _END_CHARACTERS:
            text = f"{text[:_END_CHARACTERS]} [...] {text[-_END_CHARACTERS:]}"
        with self._lock:
            last = self._last
            if (last.kind, last.text) == (kind, text) and ranks - last.ranks:  # one line for a thousand ranks
                last.ranks |= ranks
            else:
                self._last = _Entry(last.number + 1, time.time(), kind, text, ranks)
                self._entries[kind].append(self._last)
            self._write_soon()

    def _write_soon(self) -> None:
        """On the side, since the owner's thread must not wait for a shared disk."""
        if self._folder and time.monotonic() >= self._write_at:
            self._write_at = time.monotonic() + _WRITE_AFTER_SECONDS
            timer = threading.Timer(_WRITE_AFTER_SECONDS, self.write)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is ending, or may start no more threads
                timer.start()

    def text(self) -> str:
        with self._lock:
            entries = sorted((e for kept in self._entries.values() for e in kept), key=lambda e: e.number)
            dropped = self._last.number - len(entries)
            return self._earlier + "\n".join(
                [*[f"({dropped:,} older events are left out)"] * bool(dropped), *map(str, entries)]
            )
