"""What the store channel's thread does on a sending rank, and on rank 0."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ezpz_nb.history.notices import warn_once
from ezpz_nb.history.pipeline import store_channel
from ezpz_nb.history.pipeline.gatherer import Gatherer
from ezpz_nb.history.pipeline.live_run import Run
from ezpz_nb.history.worker import batch_interval
from ezpz_nb.protocol.ranks import name_ranks

_PATIENCE = 5.0  # seconds for a rank to answer, on top of its interval


class _StoreClient:
    """Connects to the job's store when first needed, and again after a failure."""

    def __init__(self, world_size: int, store: Any = None) -> None:
        self.world_size = world_size
        self._store = store
        self._connection: store_channel.Connection | None = None
        self._retry_at = 0.0

    def _answer_deadline(self) -> float:
        return time.monotonic() + _PATIENCE + batch_interval(self.world_size)

    def _with_store(self, action: Callable[[Any], None]) -> bool:
        """Run `action` if the store can be reached. Its host may be dead, which others report."""
        try:
            if self._store is None:
                is_due = self.world_size > 1 and time.monotonic() > self._retry_at
                if not is_due or (address := store_channel.find_store()) is None:
                    return False
                self._connection = store_channel.Connection(*address)
                self._store = self._connection.store
            if self._connection is not None:
                self._connection.check()
            action(self._store)
        except (OSError, RuntimeError):
            self._store, self._connection, self._retry_at = None, None, time.monotonic() + 5
            return False
        return True


class Shipper(_StoreClient):
    """Sends a rank's batches to rank 0. `pack` moves all that has been logged so far into the outbox."""

    def __init__(self, rank: int, world_size: int, pack: Callable[[], object], store: Any = None) -> None:
        super().__init__(world_size, store)
        self.sender = store_channel.Sender(rank, world_size)
        self._pack = pack
        self.ended = -1
        self._answered = 0
        self._present = True

    def routine(self) -> float | None:
        if not self._present:
            return None
        self._with_store(self._ship)
        is_held_up = self._store is not None and self.sender.is_held_up()
        return 0.05 if is_held_up else 1.1 * batch_interval(self.world_size)

    def leave(self) -> bool:
        """Send the rest. Returns whether rank 0 has taken everything."""
        self._present, self._retry_at = False, 0.0
        taken = [False]

        def check(store: Any) -> None:
            self._ship(store)
            taken[0] = self.sender.all_taken(store)

        deadline, sent = 0.0, -1
        while self._with_store(check) and not taken[0]:
            if self.sender.sent > sent:
                deadline, sent = self._answer_deadline(), self.sender.sent
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return taken[0]

    def _ship(self, store: Any) -> None:
        asked = self.sender.asked_round(store)
        if asked != self._answered:
            self._pack()
            self._answered = asked
        self.sender.post(store, asked, self._present, self.ended)


class Collector(_StoreClient):
    """On rank 0: hands the other ranks' batches to the gatherer, and waits for those that are late."""

    def __init__(self, world_size: int, gatherer: Gatherer, store: Any = None) -> None:
        super().__init__(world_size, store)
        self._gatherer = gatherer
        self.cell = 0
        self.ranks: Sequence[int] | None = None  # those that run the cell; in a script, all
        self._last_batch = 0.0
        self._silent: dict[int, store_channel.Status] = {}  # not waited for again, until they speak

    @cached_property
    def receiver(self) -> store_channel.Receiver:
        return store_channel.Receiver(self.world_size)

    def poll(self) -> bool:
        return self._with_store(self._take)

    def wait_for(self, receipts: dict[int, int], deadline: float) -> list[int]:
        """Take each rank's batches up to its receipt. Returns the ranks that are still short."""

        def short() -> list[int]:
            return [rank for rank, last in receipts.items() if self.receiver.taken.get(rank, last) < last]

        self._poll_while(short, deadline, pause=0.002)
        return short()

    def settle(self, run: Run | None, since: float) -> None:
        """Take all that the other ranks have logged until now. `since` is when rank 0 began to log."""
        if not self.poll():
            return
        statuses = self.receiver.statuses
        others = [rank for rank in (statuses if self.ranks is None else self.ranks) if rank in statuses]
        # A rank that has only just made its History is not known yet.
        self._poll_while(lambda: any(statuses[rank] == store_channel.Status() for rank in others), since + 2)
        self._ask(others)
        for _ in range(2):  # with no barrier before this call, a rank may be about to log its last step
            if run is not None and not run.is_level():
                self._ask(others)

    def see_off(self, since: float, stay: bool) -> None:
        """At exit. With `stay`, keep serving the ranks that still log, since the store ends with us."""
        self.settle(None, since)
        quiet = time.monotonic()
        while stay and any(map(self._is_expected, self.receiver.statuses)):
            if time.monotonic() > max(quiet, self._last_batch) + _PATIENCE or not self.poll():
                break
            time.sleep(0.02)

    def _ask(self, ranks: list[int]) -> None:
        asked: list[int] = []
        if not self._with_store(lambda store: asked.append(self.receiver.ask(store))):
            return

        def late() -> list[int]:
            statuses = self.receiver.statuses
            return [
                rank
                for rank in filter(self._is_expected, ranks)
                if statuses[rank].round < asked[0] and statuses[rank].ended < self.cell
            ]

        self._poll_while(late, self._answer_deadline())
        if late():
            warn_once(f"No answer from {name_ranks(late())}, whose latest metrics may be missing.")
            self._silent.update({rank: self.receiver.statuses[rank] for rank in late()})

    def _is_expected(self, rank: int) -> bool:
        status = self.receiver.statuses[rank]
        return status.present and status != self._silent.get(rank)

    def _poll_while(self, waiting: Callable[[], object], deadline: float, pause: float = 0.01) -> None:
        while self.poll() and waiting() and time.monotonic() < deadline:
            time.sleep(pause)

    def _take(self, store: Any) -> None:
        messages = self.receiver.poll(store)
        if not messages:
            return
        from ezpz_nb.history.pipeline.batch import decode

        batches = []
        for message in messages:
            try:
                batches.append(decode(message))
            except ValueError:
                warn_once("A batch of metrics in the job's store was not readable, and was left out.")
        self._gatherer.take(batches, self.world_size)
        self._last_batch = time.monotonic()
