"""Frees the ranks that wait for one that has failed, stopped or died.

It closes only the groups in which somebody is stranded: a rank that is busy with work of its own finishes
it, and meets the closed group only if it goes on to use it.
"""

from __future__ import annotations

from collections.abc import Collection

from ezpz_nb.notebook.ranks.state import Damage, World
from ezpz_nb.notebook.recovery.probing import Prober, Snapshot
from ezpz_nb.protocol.collective_counts import Ledger, group_of, ranks_ahead, stranded_groups

QUIET_SECONDS = 0.15
_QUIET_BYTES = 1 << 16  # heartbeats and metrics never stop
_MAX_WAIT_FOR_QUIET_SECONDS = 5.0
_MAX_WAIT_FOR_DEVICES_SECONDS = 1.0


def ledgers_of(snapshot: Snapshot) -> dict[int, Ledger]:
    return {rank: probe["ledger"] for rank, probe in snapshot.items()}


def with_neighbours(groups: set[str], snapshot: Snapshot) -> set[str] | None:
    """An accelerator's communicators share its queue, so all (None) are aborted if one is."""
    return None if groups and any(probe["asynchronous"] for probe in snapshot.values()) else groups


def _unsettled(snapshot: Snapshot) -> set[int]:
    return {rank for rank, probe in snapshot.items() if probe["unsettled"]}


def is_quiet(before: Snapshot, after: Snapshot, groups: Collection[str] | None) -> bool:
    """Whether nothing moved in `groups` (None for all). Closing in mid-transfer can leave gloo stuck."""
    for rank in before.keys() & after.keys():
        if after[rank]["traffic"] - before[rank]["traffic"] > _QUIET_BYTES:
            return False
        for channel, count in after[rank]["ledger"].items():
            if (groups is None or group_of(channel) in groups) and before[rank]["ledger"].get(
                channel
            ) != count:
                return False
    return True


class Rescue:
    def __init__(self, world: World, cell: int) -> None:
        self.damage = Damage(set())
        self.latest: Snapshot = {}
        self.ran_on: set[int] = set()  # the ranks whose devices went past an aborted collective
        self._world = world
        self._cell = cell
        self._prober = Prober(world, QUIET_SECONDS)
        self._wanted_since: float | None = None

    @property
    def refusal(self) -> str:
        """Why the ranks that wait cannot be freed; nothing if they can."""
        return next(filter(None, (probe.get("refusal") for probe in self.latest.values())), "")

    def tick(self, now: float, running: Collection[int], stopping: bool, died: bool) -> None:
        """`running` are the ranks that may still begin operations."""
        snapshot = self._prober.poll(now)
        if snapshot is None:
            return
        before, self.latest = self.latest, snapshot
        if self.refusal:
            return
        groups = self._groups_to_close(snapshot, running, stopping, died)
        if self.damage.everything_closed or groups == set():
            self._wanted_since = None
        elif self._wanted_since is None:
            self._wanted_since = now
        elif now - self._wanted_since < _MAX_WAIT_FOR_DEVICES_SECONDS and self._may_drain(snapshot):
            return
        elif is_quiet(before, snapshot, groups) or now - self._wanted_since > _MAX_WAIT_FOR_QUIET_SECONDS:
            self._close(groups, snapshot, running)

    def _groups_to_close(
        self, snapshot: Snapshot, running: Collection[int], stopping: bool, died: bool
    ) -> set[str] | None:
        ledgers = ledgers_of(snapshot)
        # A rank in backward may just be computing; if it waits, its ledger shows it.
        blocked = any(snapshot[rank]["call"] not in ("", "backward") for rank in running if rank in snapshot)
        if died or (stopping and (blocked or ranks_ahead(ledgers) or _unsettled(snapshot))):
            return None
        stranded = stranded_groups(ledgers, set(snapshot) - set(running)) - self.damage.closed
        return with_neighbours(stranded, snapshot)

    def _may_drain(self, snapshot: Snapshot) -> bool:
        """Whether a device is still working on collectives that all their members have begun."""
        return not self._world.dead and bool(_unsettled(snapshot) - ranks_ahead(ledgers_of(snapshot)))

    def _close(self, groups: set[str] | None, snapshot: Snapshot, running: Collection[int]) -> None:
        world = self._world
        # An aborted NCCL collective returns garbage instead of raising, so its rank must not go on.
        self.ran_on = _unsettled(snapshot)
        ahead = {rank for rank in ranks_ahead(ledgers_of(snapshot)) if snapshot[rank]["asynchronous"]}
        world.link.tell((self.ran_on | ahead) & set(running), "interrupt", cell=self._cell)
        world.link.tell(world.alive, "close_groups", names=None if groups is None else sorted(groups))
        self.damage.closed |= groups or set()
        self.damage.everything_closed = groups is None
        self._wanted_since = None
