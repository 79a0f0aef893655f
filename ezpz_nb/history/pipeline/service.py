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
from ezpz_nb.history.pipeline.gatherer import AUTOMATIC_SITE, Gatherer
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
_BATCH_VALUES = 20_000  # so that a batch stays far below the store's limit of 8 MB a value
_IDLE_POLL_SECONDS = 5.0  # between rank 0's polls while no cell runs
_STUCK_SECONDS = 10.0  # a packer that makes no progress for this long is no longer waited for


def new_cluster_id() -> str:
    return os.urandom(6).hex()


def _is_cells_own(key: str) -> bool:
    """Whether this is the key of a cell's default run or of its automatic one."""
    return key.partition(":")[2].startswith((f"{DEFAULT_SITE}:", f"{AUTOMATIC_SITE}:"))


class Service:
    """A process's metrics: the rows that wait, the threads that move them, and the work at exit."""

    def __init__(self) -> None:
        self.pending: deque[tuple[Stream, int, float, dict[str, Any]]] = deque()
        self.gatherer = Gatherer(self._is_over)
        self.packer_is_awake = False
        self.step_hook: Callable[[int], None] | None = None
        self.publish: Callable[[dict[str, Any]], None] | None = None  # to the kernel; None in a script
        self.cell = 0
        self.prefix = "0"  # of the keys of the runs that this cell makes
        self.cluster = new_cluster_id()  # a notebook's ranks agree on another as they start
        self.busy = True  # always in a script; on a notebook's rank, only during a cell
        self._channel_is_idle = False
        self.rank = 0
        self.world_size = 1
        self.pack_counter = 0  # rises before and after each batch, so it is odd while one is being packed
        self.has_device_values = False
        self._pid = 0  # of the process that runs the threads: 0 before `start`, and -1 after `close`
        self._last_opened = 0.0
        self.count_by_site: Counter[str] = Counter()  # how many Histories each site has made in this cell
        self._save_if_not_gathered: list[Stream] = []
        self._stuck_at = -1  # the `pack_counter` at which the packer was found to hang
        self._shipper: sender.Shipper | None = None

    @property
    def _in_script(self) -> bool:
        return self.publish is None

    def start(self) -> None:
        if self._pid:
            return
        place = placement.current()
        self.rank = place.rank
        self.world_size = place.world_size
        if self.rank == 0:
            self._collector = sender.Collector(self.world_size, self.gatherer)
        self._packer = Worker("ezpz-metrics-packer", self._pack_routine)
        self._channel = Worker("ezpz-metrics-channel", self._channel_routine)
        self._pid = os.getpid()
        self.hook_exit()
        if self.rank == 0:
            self._channel.wake()

    def hook_exit(self) -> None:
        """Have `close` run before every exit handler that has been registered so far, such as W&B's."""
        atexit.unregister(self.close)
        atexit.register(self.close)

    def begin(self, cell: int, ranks: Sequence[int], prefix: str = "") -> None:
        self.cell = cell
        self.prefix = self.without_cluster(prefix) or str(cell)
        self.busy = True
        if self._channel_is_idle:
            self._channel_is_idle = False
            self._channel.wake()
        self.count_by_site.clear()
        if self._pid and self.rank == 0:
            self._collector.cell = cell
            self._collector.ranks = ranks
            self.gatherer.begin(f"{self.prefix}:")

    def with_cluster(self, key: str) -> str:
        """A saved key names the cluster that made it, because cell numbers start again in each cluster."""
        return key if key.startswith("cluster-") else f"cluster-{self.cluster}/{key}"

    def without_cluster(self, key: str) -> str:
        return key.removeprefix(f"cluster-{self.cluster}/")

    def end(self) -> None:
        if self._shipper is not None:
            self._shipper.ended = self.cell
        self.busy = False

    def open(self, site: str, name: str | None, shared: bool, options: RunOptions) -> Stream:
        """Start a run. The nth History made at `site` is the same run on all ranks, with no collective."""
        self.start()
        if self._pid != os.getpid():
            raise UsageError("Metrics cannot be logged from a forked process, such as a DataLoader's worker.")
        self.count_by_site[site] += 1
        owner = "shared" if shared else self.rank
        key = f"{self.prefix}:{site}:{self.count_by_site[site]}:{owner}"
        run = None
        writes_own_file = not shared and options.path is not None
        if self.rank == 0 or writes_own_file:
            run = self.gatherer.open(key, name, self.world_size if shared else 1, options)
        stream = Stream(key, name, self.rank, shared, run)
        stream.config = options.config
        return self.serve(stream)

    def serve(self, stream: Stream) -> Stream:
        """Get ready to carry the rows of `stream`."""
        self._last_opened = stream.opened
        # In a notebook, the user has no History through which to read this rank's rows of such a run.
        stream.stores_rows = self._in_script or not _is_cells_own(stream.key)
        if self._in_script and (stream.run is None or stream.shared):
            store_channel.find_store()  # now, while the script's process group still exists
            if stream.run is None and stream.shared:
                self._save_if_not_gathered = [*self._save_if_not_gathered[-63:], stream]
        if stream.shared and self.rank != 0 and self._shipper is None:
            self._shipper = sender.Shipper(self.rank, self.world_size, self.flush)
            self._channel.wake()
        return stream

    def _is_over(self, key: str) -> bool:
        """Whether this run has ended with an earlier cell. A frozen rank may bring its rows late."""
        cell = key.partition(":")[0]
        is_earlier = cell.isdecimal() and int(cell) < self.cell and cell != self.prefix
        return _is_cells_own(key) and is_earlier

    def wake_packer(self) -> None:
        """Called after a row was added while the packer slept, or when too many rows wait."""
        if len(self.pending) > PENDING_LIMIT:
            self.flush()
        else:
            self._packer.wake()

    def flush(self) -> bool:
        """Pack all that has been logged. Gives up only if the packer hangs, on a device or a disk."""
        while self.pending or self.pack_counter % 2 == 1:
            before = self.pack_counter
            if self._pid != os.getpid() or before == self._stuck_at:
                break
            if self._packer.call(self._pack, _STUCK_SECONDS):
                return True
            if self.pack_counter == before:
                self._stuck_at = before
                warn_once("Metrics are held up: reading them from the device, or writing them, does not end.")
        return not self.pending

    def receipt(self) -> int:
        """The number of this rank's latest batch, for rank 0 to wait for. 0 would mean nothing was logged."""
        if self._shipper is None:
            return 1
        return max(1, self._shipper.sender.outbox.count)

    def collect(self, receipts: dict[int, int], timeout: float) -> None:
        deadline = time.monotonic() + timeout

        def job() -> None:
            behind = self._collector.wait_for(receipts, deadline - min(0.25, timeout / 4))
            if behind:
                warn(f"The last metrics of {name_ranks(behind)} did not arrive in time.")
            self.gatherer.write_again()
            for run in self.gatherer.active():
                if run.tracker is not None:
                    run.tracker.flush(timeout=0)

        self.flush()
        self._channel.call(job, timeout)
        self._update_dashboard()
        self.busy = False

    def settle(self, stream: Stream) -> None:
        """Wait until `stream.rows()` has this rank's latest rows, and on rank 0 the other ranks' too."""
        self.flush()
        if self.rank == 0 and stream.shared and self.world_size > 1:
            self._channel.call(lambda: self._collector.settle(stream.run, stream.opened), 40)
        self.gatherer.write_again()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self.flush()
        if self._in_script and self.rank == 0:
            succeeded = not hasattr(sys, "last_value")  # which an uncaught exception sets
            self._channel.call(lambda: self._collector.collect_at_exit(self._last_opened, succeeded), 1e6)
        elif self._in_script and self._shipper is not None:
            self._channel.call(self._leave, 1e6)
        self._packer.stop(1)
        self._channel.stop(2)
        self._pid = -1
        for run in self.gatherer.write_again():
            warn(f"The last rows of the run {run.name} could not be written, and are lost.")
        if self.rank == 0:
            if self._in_script:
                self.gatherer.warn_of_flags(wait=False)
            finish_all()

    def _leave(self) -> None:
        if self._shipper is None or self._shipper.leave():
            return
        for stream in self._save_if_not_gathered:
            if path := stream.write_own_run(self.world_size):
                warn(f"Rank 0 did not gather all of rank {self.rank}'s metrics, so they are in {path}.")

    def _pack_routine(self) -> float | None:
        self.packer_is_awake = False  # before the check, so that a row added from now on wakes the packer
        if not self.pending:
            return None
        self.packer_is_awake = True
        self._pack()
        return batch_interval(self.world_size)

    def _pack(self) -> None:
        """Turn the rows that are pending now into batches, each of a bounded size."""
        rows_left = len(self.pending)
        while rows_left:
            self.pack_counter += 1
            try:
                by_stream: dict[Stream, list[Row]] = {}
                room = _BATCH_VALUES
                while rows_left and room > 0:
                    stream, step, when, metrics = self.pending.popleft()
                    by_stream.setdefault(stream, []).append((step, when, metrics))
                    rows_left -= 1
                    room -= len(metrics)
                for stream, rows in by_stream.items():
                    self._pack_stream(stream, rows)
            finally:
                self.pack_counter += 1
            self._channel.wake()

    def _pack_stream(self, stream: Stream, rows: list[Row]) -> None:
        from ezpz_nb.history.pipeline.batch import Axes, encode, make_batch

        if self.has_device_values:
            read_device_values(metrics for _, _, metrics in rows)
            # A row is empty now if all it had were partial DTensors whose other parts did not come.
            rows = [(step, when, metrics) for step, when, metrics in rows if metrics]
            if not rows:
                return
        is_first = stream.axes is None
        stream.axes = stream.axes or Axes()
        is_rewound, stream.is_rewound = stream.is_rewound, False
        if is_rewound:
            stream.axes.go_back_before(rows[0][0])
        batch = make_batch(stream.key, stream.name, self.rank, rows, stream.axes)
        if is_first:
            batch = replace(batch, config=stream.config)
        if stream.resuming:
            batch = self._resume(stream, batch, None if is_rewound else rows[0])
        if stream.run is not None:
            self.gatherer.take([batch], self.world_size)
            return
        if stream.shared and self._shipper is not None:
            self._shipper.sender.outbox.put(encode(batch))
        if stream.stores_rows:
            stream.store_rows(batch.text)

    def _resume(self, stream: Stream, batch: Batch, first: Row | None) -> Batch:
        """Mark the restore in the file. This waits for the first row, as a restored History may go unused.

        There is no `first` if the run has been taken back to the snapshot, and so goes on without a break.
        """
        stream.resuming = False
        if stream.run is not None and stream.run.tracker is not None:
            stream.run.tracker.use(stream.own_sinks)
        if first is None:
            return batch
        step, when, _ = first
        mark = runfile.format_resumed(step, self.rank, when, self.cluster)
        return replace(batch, text=mark + batch.text)

    def _channel_routine(self) -> float | None:
        was_busy = self.busy  # if a cell ends during this round, one more round has to report that
        if self.rank == 0:
            pause: float | None = self._gather()
        elif self._shipper is not None:
            pause = self._shipper.routine()
        else:
            pause = None
        # This is set before `busy` is read, so that a cell that begins from now on wakes the thread.
        self._channel_is_idle = pause is not None
        if was_busy or self.busy or self._has_unsent_data():
            self._channel_is_idle = False
            return pause
        # Rank 0 goes on polling, because a thread of the user's may log between cells.
        return _IDLE_POLL_SECONDS if self.rank == 0 else None

    def _has_unsent_data(self) -> bool:
        if self._shipper is not None:
            return self._shipper.sender.is_held_up()
        return self.gatherer.changed

    def _gather(self) -> float:
        if self.world_size == 1 and self._in_script:  # some launchers tell the size only at set-up
            self.world_size = placement.current().world_size
            self._collector.world_size = self.world_size
        self._collector.poll()
        self.gatherer.write_again()
        if self._in_script:
            self.gatherer.warn_of_flags(wait=True)
        else:
            self._update_dashboard(at_most_every=0.4)
        return 0.55

    def _update_dashboard(self, at_most_every: float = 0.0) -> None:
        if self.publish is not None:
            self.gatherer.publish(self.publish, at_most_every)


service = Service()
