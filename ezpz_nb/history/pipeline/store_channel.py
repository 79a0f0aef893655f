"""Batches travel to rank 0 through the job's key-value store, outside any process group.

A rank stores each batch under its own next number, and then its status. Rank 0 polls one counter,
reads the statuses when that has changed, deletes the batches that it takes, and notes how far it got.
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
_POSTS = "posts"  # the key of a counter that rises whenever any rank has posted
_ROUND = "round"  # the key of a counter that rank 0 raises to ask every rank for all that it has logged
_IN_STORE_LIMIT = 64 << 20  # for all ranks together; beyond it, batches wait on their own rank's disk
_MAX_BATCHES_A_POLL = 100_000  # of one rank, whatever its status claims
# The store of a script's own process group. This reference lets it outlive destroy_process_group().
_script_store: Any = None


def find_store() -> tuple[str, int] | None:
    """The address of the job's store, also where the script made its process group by itself."""
    global _script_store
    address = world.store_address()
    if address is not None:
        return address
    if _script_store is None and placement.has_group():
        store = world.default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        _script_store = store
    if hasattr(_script_store, "port"):
        return _script_store.host, _script_store.port
    return None


class StoreConnection:
    """A separate client of the store, because a shared one is blocked while another thread waits in it.

    torch prints a C++ stack when a client finds its server gone. To avoid that, `check` looks at a second,
    idle socket before each use. The stack still appears if the server dies during a request.
    Raises OSError or RuntimeError if the store cannot be reached.
    """

    def __init__(self, host: str, port: int) -> None:
        import torch.distributed as dist

        self._sentinel = socket.create_connection((host, port), _TIMEOUT)
        self._sentinel.setblocking(False)
        weakref.finalize(self, self._sentinel.close).atexit = False
        timeout = timedelta(seconds=_TIMEOUT)
        client = dist.TCPStore(host, port, is_master=False, timeout=timeout, wait_for_workers=False)
        self.store = dist.PrefixStore(f"ezpz_nb/metrics/1/{rendezvous.attempt()}", client)

    def check(self) -> None:
        """Raise if the server has closed the idle socket. Nothing else makes that socket readable."""
        with contextlib.suppress(BlockingIOError):
            self._sentinel.recv(1)
            raise ConnectionError("The store has closed.")


class BatchQueue:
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
    round: int = 0  # the latest round that this rank has answered
    present: bool = False  # from the rank's first post until it exits
    ended: int = -1  # the latest cell of which it has sent everything; it answers no rounds until the next


class BatchSender:
    """A rank's end of the channel."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.outbox = BatchQueue()
        self.sent = 0
        self._limit = _IN_STORE_LIMIT // world_size
        self._untaken: deque[int] = deque()  # the sizes of the batches that rank 0 may not have taken yet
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
        if message is None:
            status = Status(self.sent, answering, present, ended)
        else:  # batches still wait for room, so the rank cannot yet say that it has answered or ended
            status = Status(self.sent, present=True)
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


class BatchReceiver:
    """Rank 0's end of the channel."""

    def __init__(self, world_size: int) -> None:
        self.statuses = dict.fromkeys(range(1, world_size), Status())
        self.taken = dict.fromkeys(self.statuses, 0)
        self._last_store: Any = None
        self._last_posts = 0

    def ask(self, store: Any) -> int:
        return int(store.add(_ROUND, 1))

    def poll(self, store: Any) -> list[bytes]:
        """Return the batches that have been posted since the last call, and delete them from the store."""
        posts = store.add(_POSTS, 0)
        if not posts or (store is self._last_store and posts == self._last_posts):
            return []
        self._read_statuses(store)
        keys = [
            f"batch/{rank}/{number}"
            for rank, status in self.statuses.items()
            for number in range(self.taken[rank] + 1, status.sent + 1)
        ]
        messages = [bytes(message) for message in store.multi_get(keys)] if keys else []
        newly_taken = {
            rank: status.sent for rank, status in self.statuses.items() if status.sent > self.taken[rank]
        }
        self.taken.update(newly_taken)
        self._last_store = store
        self._last_posts = posts
        with contextlib.suppress(RuntimeError):  # the messages are returned even if the store now fails
            for key in keys:
                store.delete_key(key)
            if newly_taken:
                counts = [str(count) for count in newly_taken.values()]
                store.multi_set([f"taken/{rank}" for rank in newly_taken], counts)
        return messages

    def _read_statuses(self, store: Any) -> None:
        keys = [f"status/{rank}" for rank in self.statuses]
        if store is not self._last_store:
            for key in keys:  # reading a key that is not there would block
                store.append(key, " ")
        for rank, text in zip(self.statuses, store.multi_get(keys)):
            fields = text.split()
            if not fields:  # the rank has not posted yet
                self.statuses[rank] = Status()
                continue
            with contextlib.suppress(ValueError):
                sent, answered, present, ended = map(int, fields)
                sent = min(sent, self.taken[rank] + _MAX_BATCHES_A_POLL)
                self.statuses[rank] = Status(sent, answered, bool(present), ended)
