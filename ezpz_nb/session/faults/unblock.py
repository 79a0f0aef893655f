"""Frees the ranks that wait for one that has failed, stopped or died.

It closes only the groups in which a rank is blocked for good. A rank that is busy with work of its own
finishes it, and meets the closed group only if it goes on to use it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from typing import Optional

from ezpz_nb.protocol.collective_counts import blocked_groups, group_of, ranks_ahead
from ezpz_nb.protocol.replies import VOTE
from ezpz_nb.protocol.requests import CloseGroups, Interrupt
from ezpz_nb.session.faults.hangs import list_by_ranks
from ezpz_nb.session.faults.probing import Prober, Probes, counts_of
from ezpz_nb.session.ranks.client import Ranks

Groups = Optional[frozenset[str]]  # None stands for all
QUIET_SECONDS = 0.15
_QUIET_BYTES = 1 << 16  # heartbeats and metrics arrive even while the ranks are quiet
_SIGNAL_SECONDS = 1e-4  # the CPU time that a waiting thread uses when Stop's signals wake it
_MAX_WAIT_FOR_QUIET_SECONDS = 5.0
_MAX_WAIT_FOR_DEVICES_SECONDS = 1.0


def name_groups(groups: Groups) -> str:
    return "all groups" if groups is None else f"groups {', '.join(sorted(groups))}"


def with_neighbours(groups: Collection[str], probes: Probes) -> Groups:
    """Return what must be closed to close `groups`.

    On an accelerator that is all groups, because their communicators share the device's queue.
    """
    if groups and any(probe["asynchronous"] for probe in probes.values()):
        return None
    return frozenset(groups)


def _unsettled(probes: Probes) -> set[int]:
    return {rank for rank, probe in probes.items() if probe["unsettled"]}


def updating(probes: Probes, running: Collection[int]) -> set[int]:
    return {rank for rank, probe in probes.items() if probe["updating"] and rank in running}


def is_quiet(before: Probes, after: Probes, groups: Groups) -> bool:
    """Whether nothing moved in `groups`. Closing in mid-transfer can leave gloo stuck."""
    for rank in before.keys() & after.keys():
        if after[rank]["traffic"] - before[rank]["traffic"] > _QUIET_BYTES:
            return False
        moved = after[rank]["counts"].items() - before[rank]["counts"].items()
        if any(groups is None or group_of(channel) in groups for channel, _ in moved):
            return False
    return True


def is_at_rest(before: Probes, after: Probes, running: Collection[int]) -> bool:
    """Whether two rounds of probes prove that no transfer is under way, however close together they were."""
    if before.keys() != after.keys() or not set(running).issubset(after):
        return False
    for rank, probe in after.items():
        earlier, later = before[rank]["at_rest"], probe["at_rest"]
        if earlier is None or later is None or probe["asynchronous"]:
            return False
        if rank in running and later - earlier > _SIGNAL_SECONDS:
            return False
    return True


class Unblocker:
    def __init__(self, ranks: Ranks, cell: int) -> None:
        self.closed: Groups = frozenset()
        self.latest: Probes = {}
        self.waits_for_updates = True
        self.ran_on: set[int] = set()  # the ranks whose devices went past an aborted collective
        self._ranks = ranks
        self._cell = cell
        self._prober = Prober(ranks, 0.0)
        self._began: float | None = None
        self._wanted_since: float | None = None  # since when there have been groups to close
        # The round of probes with which a later one is compared to see whether the ranks are quiet.
        self._baseline: Probes = {}
        self._baseline_at = 0.0

    @property
    def refusal(self) -> str:
        """Why the ranks that wait cannot be freed, or "" if they can."""
        for probe in self.latest.values():
            if probe["refusal"]:
                return probe["refusal"]
        return ""

    def tick(self, now: float, running: Collection[int], stopping: bool, died: bool) -> None:
        """`running` are the ranks that may still begin operations."""
        if self._began is None:
            self._began = now
        # Most faults are settled by the first few rounds of probes, so later rounds come less often.
        self._prober.interval = min((now - self._began) / 2 + self._ranks.state.size / 1000, QUIET_SECONDS)
        probes = self._prober.poll(now)
        if probes is None:
            return
        before = self.latest
        self.latest = probes
        if self.refusal or self.closed is None:
            return
        groups = self._groups_to_close(running, stopping, died, self.closed)
        if groups == set():
            self._wanted_since = None
            return
        if self._wanted_since is None:
            self._wanted_since = now
            self._set_baseline(probes)
            return
        waited = now - self._wanted_since
        quiet = self._check_quiet(before, probes, groups, running)
        if waited < _MAX_WAIT_FOR_DEVICES_SECONDS and self._devices_may_finish():
            return
        if quiet or waited > _MAX_WAIT_FOR_QUIET_SECONDS:
            if died:
                why = "a rank died"
            elif stopping:
                why = "the cell was stopped"
            else:
                why = "a peer has left the cell"
            self._log(groups, why if quiet else f"{why}, though data still moves")
            self._close(groups, running)
            self.closed = None if groups is None else self.closed | groups

    def _set_baseline(self, probes: Probes) -> None:
        self._baseline = probes
        self._baseline_at = self._prober.asked

    def _check_quiet(self, before: Probes, probes: Probes, groups: Groups, running: Collection[int]) -> bool:
        """Whether the ranks are provably at rest, or else nothing has moved for `QUIET_SECONDS`."""
        all_answered = len(probes) == len(self._ranks.state.alive)
        quiet = all_answered and is_at_rest(before, probes, running) and is_quiet(before, probes, groups)
        if self._prober.asked - self._baseline_at >= QUIET_SECONDS:
            quiet = quiet or is_quiet(self._baseline, probes, groups)
            self._set_baseline(probes)
        return quiet

    async def linger(self) -> None:
        """Go on for a while after the user has taken the prompt back: stuck ranks may yet be freed."""
        ranks = self._ranks
        deadline = ranks.now() + 2 * _MAX_WAIT_FOR_QUIET_SECONDS
        while ranks.state.stuck and ranks.state.last_cell == self._cell and ranks.now() < deadline:
            self.tick(ranks.now(), ranks.state.stuck, stopping=True, died=bool(ranks.state.dead))
            await asyncio.sleep(QUIET_SECONDS)

    def _groups_to_close(
        self, running: Collection[int], stopping: bool, died: bool, closed: frozenset[str]
    ) -> Groups:
        probes = self.latest
        counts = counts_of(probes)
        gone = set(probes) - set(running)
        # An update has collectives of its own, and closing their groups would leave it half done.
        # An update that is itself waiting for a rank that has left the cell can never finish.
        if self.waits_for_updates and not died and updating(probes, running) - ranks_ahead(counts, gone):
            return frozenset()
        # A rank in backward may just be computing; if it waits, its counts show it.
        in_call = any(
            probes[rank]["call"] not in ("", "backward", VOTE) for rank in running if rank in probes
        )
        if died or (stopping and (in_call or ranks_ahead(counts) or _unsettled(probes))):
            return None
        return with_neighbours(blocked_groups(counts, gone) - closed, probes)

    def _devices_may_finish(self) -> bool:
        """Whether a device is still working on collectives that all their members have begun."""
        if self._ranks.state.dead:
            return False
        return bool(_unsettled(self.latest) - ranks_ahead(counts_of(self.latest)))

    def _log(self, groups: Groups, why: str) -> None:
        uneven = blocked_groups(counts_of(self.latest), self.latest)
        places = {}
        for rank, probe in self.latest.items():
            counts = {
                channel: count for channel, count in probe["counts"].items() if group_of(channel) in uneven
            }
            call = probe["call"] or "no collective"
            begun = counts or "as many as its peers"
            places[rank] = f"in {call}, having begun {begun}"
        self._ranks.log.add(
            "recovery", f"closing {name_groups(groups)}, because {why}\n{list_by_ranks(places)}"
        )

    def _close(self, groups: Groups, running: Collection[int]) -> None:
        ranks, probes = self._ranks, self.latest
        # An aborted NCCL collective returns garbage instead of raising, so its rank must not go on.
        self.ran_on = _unsettled(probes)
        ahead = {rank for rank in ranks_ahead(counts_of(probes)) if probes[rank]["asynchronous"]}
        ranks.tell((self.ran_on | ahead) & set(running), Interrupt(self._cell))
        ranks.tell(ranks.state.alive, CloseGroups(None if groups is None else sorted(groups)))
        self._wanted_since = None
