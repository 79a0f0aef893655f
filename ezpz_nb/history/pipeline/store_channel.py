"""Batches travel to rank 0 through the job's key-value store, outside any process group.

A rank stores each batch under its own next number, and then its status. Rank 0 polls one counter,
reads the statuses when that has moved, deletes the batches that it takes, and notes how far it got.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ezpz_nb.dist import placement, rendezvous, world
from ezpz_nb.history.storage.spill import Spill

_TIMEOUT = 10  # seconds
_POSTS = "posts"  # moves whenever any rank has posted
_ROUND = "round"  # rank 0 moves it to ask every rank for all that it has
_IN_STORE_LIMIT = 64 << 20  # for all ranks together; beyond it, batches wait on their own rank's disk
_adopted: list[Any] = []  # rank 0's store must outlive a script's own destroy_process_group()


def find_store() -> tuple[str, int] | None:
    """The address of the job's store, also where the script made its process group by itself."""
    address = world.store_address()
    if address is None and not _adopted and placement.has_group():
        store = world.default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        _adopted.append(store)
    if address is None and _adopted and hasattr(_adopted[0], "port"):
        return _adopted[0].host, _adopted[0].port
    return address


class Connection:
    """A client of our own, since one that another thread blocks in serves nobody else.

    torch prints a C++ stack when a client finds its server gone, so an idle socket tells us first,
    unless the server dies during a request.
    Raises OSError or RuntimeError if the store cannot be reached.
    """

    def __init__(self, host: str, port: int) -> None:
        import torch.distributed as dist

        self._sentinel = socket.create_connection((host, port), _TIMEOUT)
        self._sentinel.setblocking(False)
        weakref.finalize(self, self._sentinel.close).atexit = False
        patience = timedelta(seconds=_TIMEOUT)
        client = dist.TCPStore(host, port, is_master=False, timeout=patience, wait_for_workers=False)
        self.store = dist.PrefixStore(f"ezpz_nb/metrics/1/{rendezvous.attempt()}", client)

    def check(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._sentinel.recv(1)
            raise ConnectionError("The store has closed.")


class Outbox:
    """A thread-safe queue of messages that spills to disk."""

    def __init__(self) -> None:
        self.count = 0  # of all messages ever put
        self._lock = threading.Lock()
        self._bytes = Spill(4 << 20)
        self._sizes: deque[int] = deque()
        self._start = 0

    def put(self, message: bytes) -> None:
        with self._lock:
            self._bytes.append(message)
            self._sizes.append(len(message))
            self.count += 1

    def peek(self) -> bytes | None:
        with self._lock:
            if not self._sizes:
                return None
            return self._bytes.read(self._start, self._sizes[0])

    def pop(self) -> None:
        with self._lock:
            self._start += self._sizes.popleft()
            if not self._sizes:
                self._start = 0
                self._bytes.clear()


@dataclass(frozen=True)
class Status:
    """What a rank last told rank 0 of itself."""

    sent: int = 0
    round: int = 0  # the latest that this rank has answered
    present: bool = False
    ended: int = -1  # the latest cell of which it has sent everything; it may doze from then on


class Sender:
    """A rank's end of the channel."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.outbox = Outbox()
        self.sent = 0
        self._limit = _IN_STORE_LIMIT // world_size
        self._untaken: deque[int] = deque()  # the sizes of the batches last sent
        self._untaken_bytes = 0
        self._posted: tuple[Any, Status] | None = None

    def asked_round(self, store: Any) -> int:
        return int(store.add(_ROUND, 0))

    def post(self, store: Any, answering: int, present: bool = True, ended: int = -1) -> None:
        while (message := self.outbox.peek()) is not None and self._has_room(store):
            store.set(f"batch/{self.rank}/{self.sent + 1}", message)
            self.outbox.pop()
            self.sent += 1
            self._untaken.append(len(message))
            self._untaken_bytes += len(message)
        status = (
            Status(self.sent, answering, present, ended) if message is None else Status(self.sent, 0, True)
        )
        if (store, status) != self._posted:
            store.set(
                f"status/{self.rank}", f"{status.sent} {status.round} {status.present:d} {status.ended}"
            )
            store.add(_POSTS, 1)
            self._posted = (store, status)

    def is_held_up(self) -> bool:
        return self.sent < self.outbox.count

    def all_taken(self, store: Any) -> bool:
        return not self.is_held_up() and self._taken(store) >= self.sent

    def _taken(self, store: Any) -> int:
        return int(store.add(f"taken/{self.rank}", 0))

    def _has_room(self, store: Any) -> bool:
        if self._untaken_bytes > self._limit:
            waiting = max(0, self.sent - self._taken(store))
            while len(self._untaken) > waiting:
                self._untaken_bytes -= self._untaken.popleft()
        return self._untaken_bytes <= self._limit


class Receiver:
    """Rank 0's end of the channel."""

    def __init__(self, world_size: int) -> None:
        self.statuses = dict.fromkeys(range(1, world_size), Status())
        self.taken = dict.fromkeys(self.statuses, 0)
        self._seen: tuple[Any, int] = (None, 0)

    def ask(self, store: Any) -> int:
        return int(store.add(_ROUND, 1))

    def poll(self, store: Any) -> list[bytes]:
        posts = store.add(_POSTS, 0)
        if not posts or (store, posts) == self._seen:
            return []
        names = [f"status/{rank}" for rank in self.statuses]
        if store is not self._seen[0]:
            for name in names:  # reading a key that is not there would block
                store.append(name, " ")
        for rank, text in zip(self.statuses, store.multi_get(names)):
            with contextlib.suppress(ValueError):
                sent, answered, present, ended = map(int, text.split() or (0, 0, 0, -1))
                self.statuses[rank] = Status(
                    min(sent, self.taken[rank] + 100_000), answered, bool(present), ended
                )
        keys = [
            f"batch/{rank}/{number}"
            for rank, status in self.statuses.items()
            for number in range(self.taken[rank] + 1, status.sent + 1)
        ]
        messages = [bytes(message) for message in store.multi_get(keys)] if keys else []
        moved = {rank: each.sent for rank, each in self.statuses.items() if each.sent > self.taken[rank]}
        self.taken.update(moved)
        self._seen = (store, posts)
        with contextlib.suppress(RuntimeError):  # what has been read is kept even if the store now fails
            for key in keys:
                store.delete_key(key)
            if moved:
                store.multi_set([f"taken/{rank}" for rank in moved], list(map(str, moved.values())))
        return messages
