"""What the store channel's thread does on a sending rank, and on rank 0."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ezpz_nb.history.notices import warn_once
from ezpz_nb.history.pipeline import store_channel
from ezpz_nb.history.pipeline.gatherer import Gatherer
from ezpz_nb.history.pipeline.live_run import LiveRun
from ezpz_nb.history.worker import batch_interval
from ezpz_nb.protocol.ranks import name_ranks

_ANSWER_SECONDS = 5.0  # seconds for a rank to answer, on top of its interval
_RECONNECT_SECONDS = 5.0


class _StoreClient:
    """Connects to the job's store when first needed, and again after a failure."""

    def __init__(self, world_size: int, store: Any = None) -> None:
        self.world_size = world_size
        self._store = store
        self._connection: store_channel.StoreConnection | None = None
        self._retry_at = 0.0

    def _answer_deadline(self) -> float:
        return time.monotonic() + _ANSWER_SECONDS + batch_interval(self.world_size)

    def _with_store(self, action: Callable[[Any], None]) -> bool:
        """Run `action`, and return whether the store could be reached. A dead host is reported elsewhere."""
        try:
            if self._store is None:
                if self.world_size <= 1 or time.monotonic() <= self._retry_at:
                    return False
                address = store_channel.find_store()
                if address is None:
                    return False
                self._connection = store_channel.StoreConnection(*address)
                self._store = self._connection.store
            if self._connection is not None:
                self._connection.check()
            action(self._store)
        except (OSError, RuntimeError):
            self._store = None
            self._connection = None
            self._retry_at = time.monotonic() + _RECONNECT_SECONDS
            return False
        return True


class Shipper(_StoreClient):
    """Sends a rank's batches to rank 0. `pack` moves all that has been logged so far into the outbox."""

    def __init__(self, rank: int, world_size: int, pack: Callable[[], object], store: Any = None) -> None:
        super().__init__(world_size, store)
        self.sender = store_channel.BatchSender(rank, world_size)
        self._pack = pack
        self.ended = -1  # the latest cell that has ended on this rank
        self._answered_round = 0
        self._present = True

    def routine(self) -> float | None:
        """Send what is in the outbox, and return the seconds until the next call."""
        if not self._present:
            return None
        self._with_store(self._ship)
        is_held_up = self._store is not None and self.sender.is_held_up()
        return 0.05 if is_held_up else 1.1 * batch_interval(self.world_size)

    def leave(self) -> bool:
        """Send the remaining batches, at exit. Returns whether rank 0 has taken them all."""
        self._present = False
        self._retry_at = 0.0
        all_taken = False

        def ship_and_check(store: Any) -> None:
            nonlocal all_taken
            self._ship(store)
            all_taken = self.sender.all_taken(store)

        deadline = 0.0
        sent = -1
        while self._with_store(ship_and_check) and not all_taken:
            if self.sender.sent > sent:  # rank 0 is making room, so wait on
                sent = self.sender.sent
                deadline = self._answer_deadline()
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return all_taken

    def _ship(self, store: Any) -> None:
        asked = self.sender.asked_round(store)
        if asked != self._answered_round:
            self._pack()
            self._answered_round = asked
        self.sender.post(store, asked, self._present, self.ended)


class Collector(_StoreClient):
    """On rank 0: hands the other ranks' batches to the gatherer, and waits for those that are late."""

    def __init__(self, world_size: int, gatherer: Gatherer, store: Any = None) -> None:
        super().__init__(world_size, store)
        self._gatherer = gatherer
        self.cell = 0
        self.ranks: Sequence[int] | None = None  # the ranks that run the cell; None in a script
        self._last_batch_at = 0.0
        # The ranks that did not answer, with their status then. They are not waited for until it changes.
        self._silent: dict[int, store_channel.Status] = {}

    @cached_property
    def receiver(self) -> store_channel.BatchReceiver:
        return store_channel.BatchReceiver(self.world_size)

    def poll(self) -> bool:
        return self._with_store(self._take)

    def wait_for(self, receipts: dict[int, int], deadline: float) -> list[int]:
        """Take each rank's batches up to the number in its receipt. Returns the ranks that are behind."""

        def behind() -> list[int]:
            return [rank for rank, last in receipts.items() if self.receiver.taken.get(rank, last) < last]

        self._poll_while(behind, deadline, pause=0.002)
        return behind()

    def settle(self, run: LiveRun | None, since: float) -> None:
        """Take all that the other ranks have logged until now. `since` is when rank 0 began to log."""
        if not self.poll():
            return
        statuses = self.receiver.statuses
        in_cell = statuses if self.ranks is None else self.ranks
        others = [rank for rank in in_cell if rank in statuses]
        # A rank that has only just made its History has not posted a status yet.
        no_status = store_channel.Status()
        self._poll_while(lambda: any(statuses[rank] == no_status for rank in others), since + 2)
        self._ask(others)
        for _ in range(2):  # with no barrier before this call, a rank may be about to log its last step
            if run is not None and not run.ranks_are_in_step():
                self._ask(others)

    def collect_at_exit(self, since: float, stay: bool) -> None:
        """With `stay`, go on while other ranks still log, because the store ends with this process."""
        self.settle(None, since)
        began = time.monotonic()
        while stay and any(map(self._is_expected, self.receiver.statuses)):
            last_activity = max(began, self._last_batch_at)
            if time.monotonic() > last_activity + _ANSWER_SECONDS or not self.poll():
                break
            time.sleep(0.02)

    def _ask(self, ranks: list[int]) -> None:
        """Ask for all that has been logged, and wait for the answers of `ranks`."""
        asked_round = 0

        def start_round(store: Any) -> None:
            nonlocal asked_round
            asked_round = self.receiver.ask(store)

        def has_answered(rank: int) -> bool:
            status = self.receiver.statuses[rank]
            return status.round >= asked_round or status.ended >= self.cell

        def late() -> list[int]:
            return [rank for rank in ranks if self._is_expected(rank) and not has_answered(rank)]

        if not self._with_store(start_round):
            return
        self._poll_while(late, self._answer_deadline())
        if silent := late():
            warn_once(f"No answer from {name_ranks(silent)}, whose latest metrics may be missing.")
            self._silent.update({rank: self.receiver.statuses[rank] for rank in silent})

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
        self._last_batch_at = time.monotonic()
