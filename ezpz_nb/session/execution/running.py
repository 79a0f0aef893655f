"""Receives the ranks' events during one cell, until it has ended. It runs on the owner's thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from ezpz_nb.protocol import events, requests
from ezpz_nb.protocol.errors import CellInterrupted
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.session.execution import tops
from ezpz_nb.session.execution.cell import Cell, CellResult
from ezpz_nb.session.execution.prompting import Prompter
from ezpz_nb.session.execution.receipts import Receipts
from ezpz_nb.session.faults import error_report, hangs, points, repair
from ezpz_nb.session.faults.health import HealthCheck
from ezpz_nb.session.faults.probing import Prober, Probes
from ezpz_nb.session.faults.unblock import Unblocker, updating
from ezpz_nb.session.output.cell_view import CellView
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.output.widgets import Widgets
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import PendingRepair

SECOND_STOP_SECONDS = 1.0
_TICK_SECONDS = 0.05
# For a short while after a fault, ticks come faster, so that the waiting ranks are freed sooner.
_URGENT_SECONDS = 0.2
_URGENT_TICK_SECONDS = 0.002
_SLOW_SECONDS = 1.5  # after this long, say who has not ended yet
_UNATTENDED_STOP_SECONDS = 10.0
_COLLECT_SECONDS = 30.0
# Ranks fail in waves, and each wave is reported to all the others. This limits the flood of requests.
_ABANDON_REQUESTS_PER_SECOND = 2000
_LOGGED_ERRORS = 16  # for each cell; a thousand would push the first cause out of the event log
_OVERFLOWED = "ezpz_nb: Some output is missing here: there was too much to store while no kernel listened.\n"
_UPDATE_SECONDS = 0.3  # after this long, say that Stop waits for an update
_WAITING_FOR_UPDATE = (
    "Stop is waiting for the update that has begun on {}.\n"
    "A second Stop cuts it short, and leaves the model half updated."
)
_WAIVED = (
    "Some ranks stepped a sharded model's optimizer while the others did not, so from then on this cell's "
    "steps were taken without agreement."
)


def _widgets_of(ranks: Ranks) -> Widgets:
    if not isinstance(ranks.widgets, Widgets):
        ranks.widgets = Widgets(lambda request: ranks.owner.post(lambda: ranks.tell([0], request)))
    return ranks.widgets


class RunningCell:
    def __init__(self, ranks: Ranks, cell: Cell, chosen: tuple[int, ...]) -> None:
        self.cell = cell
        self.sent = False
        self.profile: Any = None
        self.prompter = Prompter(ranks, self._ask_user)
        self._ranks = ranks
        self._chosen = chosen
        self._number = ranks.state.last_cell
        log_path = ranks.transport.directory / f"cell-{self._number}.log"
        self._view = CellView(cell.output, chosen, log_path, ranks.state.size > 1, _widgets_of(ranks))
        self._notice = Notice(cell.output)
        self._unblocker = Unblocker(ranks, self._number)
        self._hang_prober = Prober(ranks, events.vitals_interval(ranks.state.size))
        self._health = HealthCheck(2 * events.vitals_interval(ranks.state.size), self._warn)
        self._faults = error_report.Faults()
        self._raised: dict[int, str] = {}  # a summary of each rank's error; "" if it only followed another's
        self._finished: dict[int, events.Finished] = {}
        self._abandoned: set[int] = set()  # the failed ranks that the others have been told of
        self._abandon_at = -math.inf  # when they may next be told
        self._receipts = Receipts(ranks, self._number)
        # These ranks will send their output again, so their events are ignored until they do.
        self._resuming: set[int] = set()
        self._elapsed = 0.0  # under an earlier kernel
        self._concluded = False
        self._waited_for_update = False
        # Each of these times is infinite until it is known.
        self._began = math.inf
        self._fault_at = math.inf
        self._give_up_at = math.inf
        self._first_metrics = math.inf

    async def run(self, send: Callable[[], None]) -> CellResult:
        """`send` asks the ranks to run the cell, or to repeat what an earlier kernel has not shown of it."""
        ranks = self._ranks
        if self._faults.stopped_by:  # Stop came during the repair ahead of this cell
            raise CellInterrupted(
                "Stopped before the cell began. Variables are intact.", (), "KeyboardInterrupt"
            )
        ranks.inbox.clear()
        ranks.inbox.extend((rank, death) for rank, death in ranks.state.dead.items() if rank in self._chosen)
        send()
        ranks.change.cell_sent(self._chosen)
        self._began = ranks.now()
        self.sent = True
        ranks.wake()
        await self._follow()
        await self._collect_metrics()
        return await self._conclude()

    def stop(self, reason: str, unattended: bool) -> None:
        if self._concluded or self.cell.outcome:
            return
        now = self._ranks.now()
        again = bool(self._faults.stopped_by)
        self._ranks.log.add("fault", "Stopped again." if again else reason)
        self._ranks.change.cell_faulted()
        if again:
            self._give_up_at = min(self._give_up_at, now + SECOND_STOP_SECONDS)
            self._unblocker.waits_for_updates = False
        else:
            self._faults.stopped_by = reason
        if unattended:  # nobody is there to press Stop again
            self._give_up_at = min(self._give_up_at, now + _UNATTENDED_STOP_SECONDS)
        if again or self._fault_at < math.inf or not self.sent or not self._ranks.state.recovers:
            self._interrupt(force=again)
        else:
            self._ranks.owner.start(self._interrupt_at_a_top())

    async def _interrupt_at_a_top(self) -> None:
        await tops.hold(self._ranks, self._chosen, tops.FOR_STOP, lambda: self._fault_at < math.inf)
        if not self._concluded:
            self._interrupt(force=False)

    def _interrupt(self, force: bool) -> None:
        self._fault_at = min(self._fault_at, self._ranks.now())
        self._ranks.tell(self._working, requests.Interrupt(self._number, force))

    def resume(self, elapsed: float) -> None:
        """Follow a cell that has already run for `elapsed` seconds under an earlier kernel."""
        self._resuming = set(self._chosen)
        self._elapsed = elapsed

    async def leave(self) -> None:
        if not self._concluded:
            self._take_events()
            self._view.flush(self._ranks.now(), everything=True)
            self._resuming = set(self._chosen)  # so that later events are ignored
            await self._receipts.settle()

    @property
    def _running(self) -> frozenset[int]:
        return self._ranks.state.running

    @property
    def _working(self) -> frozenset[int]:
        """The running ranks that have not raised."""
        return self._running.difference(self._raised)

    def _ask_user(self, prompt: events.Prompt) -> None:
        self._view.flush(self._ranks.now(), everything=True)
        if self._ranks.state.background:
            self._notice.show("The cell asks for input: run %ezpz_cluster wait to answer.")
        self.cell.prompts.put(prompt)

    async def _follow(self) -> None:
        ranks = self._ranks
        next_tick = self._began + _TICK_SECONDS
        while (self._running or self._resuming) and ranks.now() < self._give_up_at:
            has_events = await ranks.until(lambda: ranks.inbox, next_tick - ranks.now())
            self._take_events()
            now = ranks.now()
            is_urgent = 0 <= now - self._fault_at < _URGENT_SECONDS
            if not has_events or now >= next_tick:
                self._tick(now)
                next_tick = ranks.now() + _TICK_SECONDS
            if is_urgent:
                next_tick = min(next_tick, ranks.now() + _URGENT_TICK_SECONDS)
        self._take_events()

    def _take_events(self) -> None:
        while self._ranks.inbox:
            rank, event = self._ranks.inbox.popleft()
            self._take(rank, event, self._ranks.now())

    def _abandon_updates(self, now: float) -> None:
        """Tell the working ranks which ranks have failed, so that they stop waiting for those votes."""
        failed = {*self._raised, *self._faults.died} - self._abandoned
        if failed and self._ranks.state.recovers and now >= self._abandon_at:
            self._abandoned |= failed
            self._abandon_at = now + len(self._working) / _ABANDON_REQUESTS_PER_SECOND
            self._ranks.tell(self._working, requests.Abandon(self._number, sorted(failed)))

    def _hurry_if_going_back(self, now: float) -> None:
        """A restart drops what the other ranks compute from now on, so it need not wait for them."""
        snapshot = self._ranks.state.resumable_snapshot
        if self.cell.may_restart and snapshot and snapshot.can_go_on_with(self.cell.run):
            self._give_up_at = min(self._give_up_at, now + SECOND_STOP_SECONDS)
            self._interrupt(force=False)

    def _take(self, rank: int, event: events.Event, now: float) -> None:
        if isinstance(event, events.Died):
            self._faults.died.append(rank)
            self._resuming.discard(rank)
            self._view.finish(rank, now)
            self._fault_at = min(self._fault_at, now)
            self._hurry_if_going_back(now)
        elif isinstance(event, events.Reply):
            self._view.add(rank, events.Text(self._number, "stderr", f"ezpz_nb: {event.error}\n"), now)
        elif not isinstance(event, events.CellEvent) or event.cell != self._number:
            return
        elif isinstance(event, events.Resuming):
            self._resuming.discard(rank)
            self._receipts.taken[rank] = event.first
            if event.overflowed:
                self._view.add(rank, events.Text(self._number, "stderr", _OVERFLOWED), now)
        elif rank in self._resuming and not isinstance(event, events.Raised):
            return
        elif isinstance(event, events.OUTPUT):
            self._receipts.taken[rank] += 1
            self._view.add(rank, event, now)
        elif isinstance(event, events.Metrics):
            self._first_metrics = min(self._first_metrics, now)
            self.cell.dashboard.feed(event.payload)
        elif isinstance(event, events.Health):
            self._health.add(rank, event.window, event.fingerprints)
        elif isinstance(event, events.Prompt):
            self.prompter.add(rank, event, now)
            self.prompter.tick(now, self._running)
        elif isinstance(event, events.Resumed):
            self.prompter.settle(event.key, None)
        elif isinstance(event, events.Raised):
            self._raised[rank] = event.summary
            self._ranks.change.cell_faulted()
            self._fault_at = min(self._fault_at, now)
            if len(self._raised) <= _LOGGED_ERRORS:
                what = f"raised {event.summary}" if event.summary else "cut off"
                self._ranks.log.add("fault", what, [rank])
        elif isinstance(event, events.Finished) and rank not in self._faults.died:
            self._finished[rank] = event
            self._view.finish(rank, now)
            if event.failure:
                self._raised.setdefault(rank, event.failure.ename)
                self._ranks.change.cell_faulted()
                self._fault_at = min(self._fault_at, now)

    def _tick(self, now: float) -> None:
        faults = self._faults
        timeout = self.cell.timeout
        self._view.flush(now)
        if self.cell.is_kept:
            self._receipts.tick(now)
        self._health.tick(now)
        # The chart appears below what was printed before the first step.
        if not self._view.holds_from_before(self._first_metrics):
            self.cell.dashboard.tick()
        if not self._running:
            return
        if timeout and self._elapsed + now - self._began > timeout and not faults.stopped_by:
            self.stop(f"Stopped by --timeout after {timeout:g} s.", unattended=True)
        if not faults.stopped_by:
            self.prompter.tick(now, self._running)
        stalled = [self._ranks.state.members[rank].vitals.stalled for rank in self._running]
        if self._fault_at < math.inf:
            self._tick_after_fault(now, all(stalled))
        elif not self.prompter.busy and not faults.stopped_by:
            self._watch_for_hang(now, any(stalled), all(stalled))

    def _warn(self, kind: str, text: str) -> None:
        self._ranks.log.add("fault", text)
        self.cell.dashboard.warn(kind, text)

    def _tick_after_fault(self, now: float, all_stalled: bool) -> None:
        """Free the ranks that wait, and tell the user what delays the end of the cell."""
        faults, unblocker = self._faults, self._unblocker
        self._abandon_updates(now)
        unblocker.tick(now, self._working, stopping=bool(faults.stopped_by), died=bool(faults.died))
        in_update = updating(unblocker.latest, self._working) if faults.stopped_by else ()
        waited = now - self._fault_at
        if unblocker.refusal and all_stalled:
            self._give_up_at = now
        elif in_update and unblocker.waits_for_updates and waited > _UPDATE_SECONDS:
            self._waited_for_update = True
            self._notice.show(_WAITING_FOR_UPDATE.format(name_ranks(in_update)))
        elif self._working and waited > _SLOW_SECONDS:
            self._notice.show(self._describe_delay())
            self._waive_hopeless_vote(unblocker.latest, all_stalled)

    def _places(self, ranks: Collection[int]) -> dict[int, str]:
        probes = self._unblocker.latest
        return hangs.whereabouts(probes, ranks, hangs.waiting_ranks(probes, ranks))

    def _describe_delay(self) -> str:
        places = hangs.list_by_ranks(self._places(self._working))
        if self._faults.stopped_by:
            return f"Not stopped yet:\n{places}\nStop again to get the prompt back."
        causes = error_report.describe_deaths(self._ranks, self._faults.died, with_output=False)
        errors = hangs.by_ranks({rank: text for rank, text in self._raised.items() if text})
        causes += [f"{ranks.capitalize()} raised {summary}" for ranks, summary in errors[:4]]
        return "\n".join([*causes, "The others are finishing their own work, unless you press Stop:", places])

    def _watch_for_hang(self, now: float, any_stalled: bool, all_stalled: bool) -> None:
        if not any_stalled:
            self._end_notice()
            return
        if now - self._began <= _SLOW_SECONDS:
            return
        probes = self._hang_prober.poll(now)
        if not probes or self._waive_hopeless_vote(probes, all_stalled):
            return
        if text := hangs.explain(probes, self._ranks.state.size, self._chosen, self._running):
            self._view.flush(now, everything=True)
            if not self._notice.text:
                self._ranks.log.add("fault", text)
            self._notice.show(text)

    def _is_showing_hang(self) -> bool:
        return self._notice.text.startswith(hangs.HEADING)

    def _end_notice(self) -> None:
        """Remove the notice. A terminal cannot erase one, so there the end of a hang is reported."""
        if self._is_showing_hang() and not self.cell.output.rich:
            self._notice.show("The ranks went on.")
        self._notice.show("")

    def _waive_hopeless_vote(self, probes: Probes, all_stalled: bool) -> bool:
        """Cancel a vote that can never end. Return whether there was one.

        Code that updates only some of a model's shards works in a script, so it must work in a cell too.
        """
        if not all_stalled or not hangs.is_vote_hopeless(probes, self._working):
            return False
        self._ranks.tell(self._working, requests.Waive(self._number))
        if _WAIVED not in self._faults.notes:
            self._faults.notes.append(_WAIVED)
        return True

    async def _collect_metrics(self) -> None:
        receipts = [(rank, end.receipt) for rank, end in self._finished.items() if end.receipt]
        cut_short = self._faults.died or self._running
        is_rank_0_idle = 0 in self._ranks.state.free and 0 not in self._running
        if (receipts or cut_short) and is_rank_0_idle:
            seconds = 1.0 if cut_short else _COLLECT_SECONDS
            await self._ranks.poll([0], requests.CollectMetrics(receipts, seconds), seconds + 1)
            self._take_events()

    async def _conclude(self) -> CellResult:
        ranks, faults = self._ranks, self._faults
        self._concluded = True
        faults.ran_on = self._unblocker.ran_on
        faults.stuck = self._places(self._running)
        for rank in self._raised:
            end = self._finished.get(rank)
            if end and end.failure:
                faults.failures[rank] = end.failure
        ranks.change.ranks_stuck(dict.fromkeys(faults.stuck, self._number))
        if faults.stuck:
            ranks.owner.start(self._unblocker.linger())
        self._note_what_needs_repair()  # before anything is drawn, since that may raise
        self._close_output()
        if self.cell.is_kept:
            self._receipts.close(self._chosen)
        if self._waited_for_update and self._unblocker.waits_for_updates:
            faults.notes.append("Stop waited for the update that had begun.")
        if faults.failed:
            await self._choose_points()
        faults.notes += await self._recover()
        if faults.failed:
            if not ranks.state.pending_repair:
                ranks.tell(ranks.state.alive, requests.Acknowledge())
            faults.loses_variables = self.cell.loses_variables
            raise error_report.make_error(faults, ranks, self.cell.local_names)
        for note in faults.notes:
            self.cell.output.write(f"{note}\n", "stderr")
        return CellResult(self._chosen, self._view.text, ranks.now() - self._began, self.profile)

    async def _choose_points(self) -> None:
        """Find out whether %ezpz_resume can go on with the cell, before a repair changes the ranks."""
        ranks, faults = self._ranks, self._faults
        has_lost_devices = any(end.lost_device for end in self._finished.values())
        if faults.died or faults.stuck or has_lost_devices:
            ranks.change.cell_lost_ranks(self.cell.dashboard.last_step)
        self.cell.has_lost_ranks = bool(faults.died or has_lost_devices) and not faults.stopped_by
        has_looped = any(end.has_looped for end in self._finished.values())
        if ranks.state.recovers and (has_looped or faults.stuck) and not self.cell.loses_variables:
            faults.resume_problem, earlier = await points.choose(ranks, self._number, self._chosen)
            if earlier is not None:
                faults.earlier_cell = [
                    f"%ezpz_resume {earlier} still goes on with the training in In[{earlier}]."
                ]
        if faults.died or has_lost_devices or (faults.stuck and faults.resume_problem != ""):
            faults.resumes_from = ranks.state.snapshot_to_resume_from()
        if faults.resume_problem is not None or faults.resumes_from:
            can_resume = faults.resume_problem == "" or faults.resumes_from is not None
            ranks.change.resumability_found(can_resume, self.cell.source)

    async def _recover(self) -> list[str]:
        """Repair what can be repaired now. Return what the user should know."""
        ranks, finished = self._ranks, self._finished
        if ranks.state.dead:
            if self._faults.died:
                ranks.tell(ranks.state.alive, requests.CloseGroups(None))
            return []
        if lost_devices := [rank for rank, end in sorted(finished.items()) if end.lost_device]:
            return [repair.give_up_devices(ranks, lost_devices)]
        if not ranks.state.stuck and not all(end.has_group for end in finished.values()):
            return [await repair.reopen(ranks)]
        if not self._faults.failed:
            return []
        if not ranks.state.recovers:
            return [repair.NOT_RECOVERED] if ranks.state.size > 1 else []
        if ranks.state.stuck:
            return [f"{self._unblocker.refusal}."] if self._unblocker.refusal else []
        return await repair.repair_if_due(ranks)

    def _note_what_needs_repair(self) -> None:
        state = self._ranks.state
        ends = self._finished.values()
        if not self._faults.failed or not state.recovers or state.dead:
            return
        if state.stuck:
            self._ranks.log.add("recovery", "the repair is put off until no rank is stuck")
            self._ranks.change.repair_needed(PendingRepair(None, True, state.alive))
        elif all(end.has_group and not end.lost_device for end in ends):
            closed = self._unblocker.closed
            if not closed and any(each.kind == "communication" for each in self._faults.failures.values()):
                closed = None  # a collective has timed out and closed its own group, so rebuild them all
            self._ranks.change.repair_needed(
                PendingRepair(closed, any(end.active for end in ends), self._chosen)
            )

    def _close_output(self) -> None:
        self._view.close(self._ranks.now())
        self._health.tick(self._ranks.now(), is_last=True)
        self.cell.dashboard.close()
        if self._fault_at == math.inf:
            self._end_notice()
        elif not self._is_showing_hang():
            self._notice.show("")  # the error replaces it
        if reports := {rank: end.profile for rank, end in sorted(self._finished.items()) if end.profile}:
            from ezpz_nb.profile.result import profile_of  # NumPy loads only when a cell is profiled

            self.profile = profile_of(reports)
            self.cell.output.display(self.profile._repr_mimebundle_())
