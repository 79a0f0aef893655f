"""What the kernel holds of one Cluster, from one set of ranks to the next. Operations act on this."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import kept
from ezpz_nb.session.execution.cell import Cell
from ezpz_nb.session.execution.coordinator import Coordinator
from ezpz_nb.session.metrics.dashboard import CellDashboard, SeenRuns
from ezpz_nb.session.nodes import Nodes
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.owner import shared_owner
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.ranks.state import Silent
from ezpz_nb.session.snapshots.cluster_snapshots import ClusterSnapshots
from ezpz_nb.system.shell import current_shell

_STATUS_SECONDS = 1.0
_WRITE_SECONDS = 5.0


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.nodes = Nodes()
        self.log = EventLog()
        self.runs = SeenRuns()
        self.snapshots = ClusterSnapshots()
        self.coordinator = Coordinator(Ranks(shared_owner(), self.log))  # each launch gets a new one
        self.background: Cell | None = None  # the latest background cell, until somebody waits for it
        self.exit_handler: Callable[[], None] = lambda: None  # registered with atexit while ranks run
        # Held while ranks start or stop. The side panel does that on its own thread, and a cell waits for it.
        self.life_cycle_lock = threading.RLock()
        self.last_save_lock = threading.Lock()
        self.why_stopped = ""  # if the ranks were stopped though the user did not ask for it just then
        self.is_caretaker = False
        self._users = 0  # the operations that are under way
        self._used_at = 0.0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._used_at = time.time()
            self._users -= 1

    @property
    def idle_seconds(self) -> float:
        state = self.ranks.state
        is_busy = self._users or state.in_cell or state.phase != "running"
        return 0.0 if is_busy else time.time() - max(state.idle_since, self._used_at)

    @property
    def ranks(self) -> Ranks:
        """The present ranks, in whatever state. It does not wait for a start or a stop."""
        return self.coordinator.ranks

    @property
    def is_running(self) -> bool:
        return self.ranks.state.phase == "running"

    def require_ranks(self) -> Ranks:
        """Return the running ranks, once any start or stop has ended. If there are none, raise."""
        with self.life_cycle_lock:
            if self.is_running:
                return self.ranks
            if own := kept.all_ours():
                raise UsageError(own[-1].attach_hint(own))
            how = "%ezpz_cluster start" if current_shell() else "Cluster.start()"
            more = self.why_stopped or kept.mention()
            raise UsageError(f"No cluster is running: start one with {how}.\n{more}".strip())

    def repaired_ranks(self) -> Ranks:
        """Like `require_ranks`, but first finish any repair that had to wait for a stuck rank."""
        ranks = self.require_ranks()
        if not ranks.state.in_cell:
            ranks.owner.run(self.coordinator.repair(current_output()))
        return ranks

    def new_ranks(self) -> Ranks:
        self.why_stopped = ""
        self.coordinator = Coordinator(Ranks(shared_owner(), self.log), self.coordinator.profile)
        return self.ranks

    def new_cell(self, **details: Any) -> Cell:
        output = current_output()
        shell = current_shell()
        local_names = shell.user_ns if shell else ()
        dashboard = CellDashboard(self.runs, output, self.status)
        return Cell(
            output,
            dashboard,
            local_names,
            is_kept=bool(self.settings.keep),
            may_restart=bool(self.settings.max_restarts),
            **details,
        )

    def status(self, refresh: bool = False) -> ClusterStatus:
        ranks = self.ranks
        if refresh and ranks.state.phase == "running":
            ranks.owner.run(ranks.poll(ranks.state.free, requests.SendVitals(), _STATUS_SECONDS))
        status = replace(ranks.state.status(), idle_seconds=self.idle_seconds, job=self.why_stopped)
        return self.nodes.add_job(status)

    def stop_pressed_at(self) -> float | None:
        """Return the time at which Stop was pressed in the latest cell, if it was."""
        latest = self.coordinator.latest
        return latest.cell.stopped_at if latest else None

    def flush_metrics(self) -> None:
        """Have rank 0 write the rows that a full disk has held back, and note in `runs` what came of it."""
        ranks = self.ranks

        async def flush() -> None:
            answers = await ranks.poll([0], requests.CollectMetrics([], _WRITE_SECONDS), _WRITE_SECONDS + 1)
            self.runs.update(answers.get(0, []))
            if 0 in ranks.state.dead and not isinstance(ranks.state.dead[0], Silent):
                self.runs.lose_unwritten()

        if self.runs.incomplete and ranks.state.phase == "running":
            ranks.owner.run(flush())
