"""The process's two background threads: one packs what was logged, one talks to the other ranks.

The training thread only appends to `pending`. Everything else happens off it, where no
KeyboardInterrupt can land. A rank that is dead or stuck can block the store channel's thread,
but never the packer.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import placement
from ezpz_nb.history.notices import warn, warn_once
from ezpz_nb.history.pipeline import sender, store_channel
from ezpz_nb.history.pipeline.gatherer import Gatherer
from ezpz_nb.history.pipeline.live_run import RunOptions
from ezpz_nb.history.pipeline.stream import Stream
from ezpz_nb.history.sinks.tracker import finish_all
from ezpz_nb.history.storage import runfile
from ezpz_nb.history.values import read_device_values
from ezpz_nb.history.worker import Worker, batch_interval
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks

if TYPE_CHECKING:
    from ezpz_nb.history.pipeline.batch import Batch, Row

DEFAULT_SITE = "log"
PENDING_LIMIT = 20_000  # rows; beyond it the training thread waits for the packer
_BATCH_VALUES = 20_000  # keeps a batch far below the store's limit of 8 MB a value
_DOZE = 5.0  # seconds between rank 0's polls while no cell runs
_STUCK = 10.0  # seconds without progress after which the packer is not waited for


class Service:
    """A process's metrics: the rows that wait, the threads that move them, and the work at exit."""

    def __init__(self) -> None:
        self.pending: deque[tuple[Stream, int, float, dict[str, Any]]] = deque()
        self.gatherer = Gatherer(self._is_over)
        self.awake = False
        self.step_hook: Callable[[int], None] | None = None
        self.publish: Callable[[dict[str, Any]], None] | None = None
        self.cell = 0
        self.cluster = os.urandom(6).hex()  # a notebook's ranks agree on one as they start
        self.busy = True  # a script always is; a notebook's rank only during a cell
        self._dozing = False
        self.rank, self.world_size = 0, 1
        self.packs = 0  # moves before and after each batch, so it is odd during one
        self.has_device_values = False
        self._pid = 0
        self._last_opened = 0.0
        self._made_at: Counter[str] = Counter()
        self._at_exit: list[Stream] = []
        self._stuck_at = -1
        self._shipper: sender.Shipper | None = None

    def start(self) -> None:
        if self._pid:
            return
        place = placement.current()
        self.rank, self.world_size = place.rank, place.world_size
        if self.rank == 0:
            self._collector = sender.Collector(self.world_size, self.gatherer)
        self._packer = Worker("ezpz-metrics-packer", self._pack_routine)
        self._channel = Worker("ezpz-metrics-channel", self._channel_routine)
        self._pid = os.getpid()
        self.hook_exit()
        if self.rank == 0:
            self._channel.poke()

    def hook_exit(self) -> None:
        """Be first at exit, before whatever has registered itself so far."""
        atexit.unregister(self.close)
        atexit.register(self.close)

    def begin(self, cell: int, ranks: Sequence[int]) -> None:
        self.cell, self.busy = cell, True
        if self._dozing:
            self._dozing = False
            self._channel.poke()
        self._made_at.clear()
        if self._pid and self.rank == 0:
            self._collector.cell, self._collector.ranks = cell, ranks
            self.gatherer.begin(f"{cell}:")

    def end(self) -> None:
        if self._shipper is not None:
            self._shipper.ended = self.cell
        self.busy = False

    def open(self, site: str, name: str | None, shared: bool, options: RunOptions) -> Stream:
        """Ranks never talk to agree on a run: the nth History made at `site` is the same on all."""
        self.start()
        if self._pid != os.getpid():
            raise UsageError("Metrics cannot be logged from a forked process, such as a DataLoader's worker.")
        self._made_at[site] += 1
        key = f"{self.cell}:{site}:{self._made_at[site]}:{'shared' if shared else self.rank}"
        run = None
        if self.rank == 0 or (not shared and options.path is not None):
            run = self.gatherer.open(key, name, self.world_size if shared else 1, options)
        stream = Stream(key, name, self.rank, shared, run)
        stream.config = options.config
        stream.keeps_rows = self.publish is None or site != DEFAULT_SITE  # nobody could ask for those
        return self.serve(stream)

    def serve(self, stream: Stream) -> Stream:
        """Get ready to carry the rows of `stream`."""
        run, shared, self._last_opened = stream.run, stream.shared, stream.opened
        if self.publish is None and (run is None or shared):
            store_channel.find_store()
            if run is None and shared:
                self._at_exit = [*self._at_exit[-63:], stream]
        if shared and self.rank != 0 and self._shipper is None:
            self._shipper = sender.Shipper(self.rank, self.world_size, self.flush)
            self._channel.poke()
        return stream

    def _is_over(self, key: str) -> bool:
        """Whether this is the default run of an earlier cell, whose rows a frozen rank may bring late."""
        cell, _, site = key.partition(":")
        return site.startswith(f"{DEFAULT_SITE}:") and cell.isdecimal() and int(cell) < self.cell

    def attend(self) -> None:
        """Called after a row was added while the packer slept, or when too many rows wait."""
        if len(self.pending) > PENDING_LIMIT:
            self.flush()
        else:
            self._packer.poke()

    def flush(self) -> bool:
        """Pack all that has been logged. Gives up only if the packer hangs, on a device or a disk."""
        while (self.pending or self.packs % 2) and self._pid == os.getpid() and self.packs != self._stuck_at:
            before = self.packs
            if self._packer.call(self._pack, _STUCK):
                return True
            if self.packs == before:
                self._stuck_at = before
                warn_once("Metrics are held up: reading them from the device, or writing them, does not end.")
        return not self.pending

    def receipt(self) -> int:
        return max(1, self._shipper.sender.outbox.count) if self._shipper else 1

    def collect(self, receipts: dict[int, int], timeout: float) -> None:
        deadline = time.monotonic() + timeout

        def job() -> None:
            short = self._collector.wait_for(receipts, deadline - min(0.25, timeout / 4))
            if short:
                warn(f"The last metrics of {name_ranks(short)} did not arrive in time.")
            self.gatherer.write_again()
            for run in self.gatherer.active():
                if run.tracker is not None:
                    run.tracker.flush(timeout=0)

        self.flush()
        self._channel.call(job, timeout)
        self._tell()
        self.busy = False

    def settle(self, stream: Stream) -> None:
        """Bring this rank's rows, and on rank 0 the other ranks' too, to where `stream` reads them."""
        self.flush()
        if self.rank == 0 and stream.shared and self.world_size > 1:
            self._channel.call(lambda: self._collector.settle(stream.run, stream.opened), 40)
        self.gatherer.write_again()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        in_script = self.publish is None
        self.flush()
        if in_script and self.rank == 0:
            failed = hasattr(sys, "last_value")
            self._channel.call(lambda: self._collector.see_off(self._last_opened, not failed), 1e6)
        elif in_script and self._shipper is not None:
            self._channel.call(self._leave, 1e6)
        self._packer.stop(1)
        self._channel.stop(2)
        self._pid = -1
        for run in self.gatherer.write_again():
            warn(f"The last rows of the run {run.name} could not be written, and are lost.")
        if self.rank == 0:
            if in_script:
                self.gatherer.warn_of_flags(wait=False)
            finish_all()

    def _leave(self) -> None:
        if self._shipper is not None and not self._shipper.leave():
            for path in filter(None, [stream.write_own_run(self.world_size) for stream in self._at_exit]):
                warn(f"Rank 0 did not gather all of rank {self.rank}'s metrics, so they are in {path}.")

    def _pack_routine(self) -> float | None:
        self.awake = False  # before the check: a row added from now on pokes us again
        if not self.pending:
            return None
        self.awake = True
        self._pack()
        return batch_interval(self.world_size)

    def _pack(self) -> None:
        from ezpz_nb.history.pipeline.batch import Axes, encode, make_batch

        left = len(self.pending)
        while left:
            self.packs += 1
            try:
                by_stream: dict[Stream, list[tuple[int, float, dict[str, Any]]]] = {}
                room = _BATCH_VALUES
                while left and room > 0:
                    row = self.pending.popleft()
                    by_stream.setdefault(row[0], []).append(row[1:])
                    left, room = left - 1, room - len(row[3])
                for stream, rows in by_stream.items():
                    if self.has_device_values:
                        read_device_values(metrics for _, _, metrics in rows)
                        if not (rows := [row for row in rows if row[2]]):
                            continue
                    is_first, stream.axes = stream.axes is None, stream.axes or Axes()
                    batch = make_batch(stream.key, stream.name, self.rank, rows, stream.axes)
                    if is_first:
                        batch = replace(batch, config=stream.config)
                    if stream.resuming:
                        batch = self._resume(stream, batch, rows[0])
                    if stream.run is not None:
                        self.gatherer.take([batch], self.world_size)
                        continue
                    if stream.shared and self._shipper is not None:
                        self._shipper.sender.outbox.put(encode(batch))
                    if stream.keeps_rows:
                        stream.keep(batch.text)
            finally:
                self.packs += 1
            self._channel.poke()

    def _resume(self, stream: Stream, batch: Batch, first: Row) -> Batch:
        """Only now, with a row, is it certain that the unpickled History is in use."""
        stream.resuming = False
        if stream.run is not None and stream.run.tracker is not None:
            stream.run.tracker.use(stream.own_sinks)
        mark = runfile.format_resumed(first[0], self.rank, first[1], self.cluster)
        return replace(batch, text=mark + batch.text)

    def _channel_routine(self) -> float | None:
        was_busy = self.busy  # a cell that ends during this round is reported in the next
        pause = self._gather() if self.rank == 0 else self._shipper.routine() if self._shipper else None
        self._dozing = pause is not None  # before the check: `begin` pokes us from now on
        if (
            was_busy
            or self.busy
            or (self._shipper.sender.is_held_up() if self._shipper else self.gatherer.changed)
        ):
            self._dozing = False
            return pause
        return _DOZE if self.rank == 0 else None  # a thread of the user's may log between cells

    def _gather(self) -> float:
        if self.world_size == 1 and self.publish is None:  # some launchers tell the size only at set-up
            self.world_size = self._collector.world_size = placement.current().world_size
        self._collector.poll()
        self.gatherer.write_again()
        if self.publish is None:
            self.gatherer.warn_of_flags(wait=True)
        else:
            self._tell(at_most_every=0.4)
        return 0.55

    def _tell(self, at_most_every: float = 0.0) -> None:
        if self.publish is not None:
            self.gatherer.publish(self.publish, at_most_every)


service = Service()
