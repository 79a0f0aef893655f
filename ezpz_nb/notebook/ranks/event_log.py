"""What happened to a cluster, and what recovery decided, for `%ezpz_cluster logs`."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ezpz_nb.protocol.ranks import name_ranks

Kind = Literal["cluster", "cell", "fault", "recovery", "death"]
MAX_ENTRIES = 200  # of each kind, so that a day of good cells pushes out neither the start nor a fault
_END_CHARACTERS = 2000  # that are kept of each end of a long text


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

    def text(self) -> str:
        with self._lock:
            entries = sorted((e for kept in self._entries.values() for e in kept), key=lambda e: e.number)
            dropped = self._last.number - len(entries)
            return "\n".join(
                [*[f"({dropped:,} older events are left out)"] * bool(dropped), *map(str, entries)]
            )
