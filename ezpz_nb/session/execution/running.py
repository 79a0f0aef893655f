"""Takes the ranks' events during one cell, and sees the cell to its end. It runs on the owner's thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from ezpz_nb.protocol import events, requests
from ezpz_nb.protocol.errors import CellInterrupted
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.session.execution.cell import Cell, CellResult
from ezpz_nb.session.execution.prompting import Prompter
from ezpz_nb.session.execution.receipts import Receipts
from ezpz_nb.session.faults import error_report, hangs, repair
from ezpz_nb.session.faults.probing import Prober, Probes
from ezpz_nb.session.faults.unblock import Unblocker, updating
from ezpz_nb.session.output.cell_view import CellView
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.output.widgets import Widgets
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import Damage

SECOND_STOP_SECONDS = 1.0
_TICK_SECONDS = 0.05
_URGENT_SECONDS, _URGENT_TICK_SECONDS = 0.2, 0.002  # after a fault, while peers are being freed
_SLOW_SECONDS = 1.5  # after this long, say who has not ended yet
_UNATTENDED_STOP_SECONDS = 10.0
_COLLECT_SECONDS = 30.0
_NOTICES_A_SECOND = 2000  # ranks fail in waves, and each wave is news to all the others
_LOGGED_ERRORS = 16  # a cell's first; a thousand would push the cause out of the log
_OVERFLOWED = "ezpz_nb: Some output is missing here: there was too much to keep while no kernel listened.\n"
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
        self._ranks, self._chosen, self._number = ranks, chosen, ranks.state.last_cell
        log_path = ranks.transport.directory / f"cell-{self._number}.log"
        self._view = CellView(cell.output, chosen, log_path, ranks.state.size > 1, _widgets_of(ranks))
        self._notice = Notice(cell.output)
        self._unblocker = Unblocker(ranks, self._number)
        self._hang_prober = Prober(ranks, events.vitals_interval(ranks.state.size))
        self._outcome = error_report.Outcome()
        self._raised: dict[int, str] = {}
        self._finished: dict[int, events.Finished] = {}
        self._abandoned: set[int] = set()
        self._receipts = Receipts(ranks, self._number)
        self._resuming: set[int] = set()  # the ranks that will send again whatever comes from them now
        self._elapsed, self._abandon_at = 0.0, -math.inf
        self._concluded = self._waited_for_update = False
        self._began = self._trouble_since = self._give_up_at = self._first_metrics = math.inf

    async def run(self, send: Callable[[], None]) -> CellResult:
        """`send` makes the ranks run the cell, or tell how they ended it."""
        ranks = self._ranks
        if self._outcome.stopped_by:  # during a repair that was due
            raise CellInterrupted(
                "Stopped before the cell began. Variables are kept.", (), "KeyboardInterrupt"
            )
        ranks.inbox.clear()
        ranks.inbox.extend((rank, death) for rank, death in ranks.state.dead.items() if rank in self._chosen)
        send()
        ranks.change.cell_sent(self._chosen)
        self.sent, self._began = True, ranks.now()
        ranks.wake()
        await self._follow()
        await self._collect_metrics()
        return await self._conclude()

    def stop(self, reason: str, unattended: bool) -> None:
        if self._concluded or self.cell.outcome:
            return
        now = self._ranks.now()
        self._ranks.log.add("fault", "Stopped again." if self._outcome.stopped_by else reason)
        self._ranks.change.cell_faulted()
        if again := bool(self._outcome.stopped_by):
            self._give_up_at = min(self._give_up_at, now + SECOND_STOP_SECONDS)
            self._unblocker.spares_updates = False
        else:
            self._outcome.stopped_by, self._trouble_since = reason, now
        if unattended:  # nobody is there to press Stop again
            self._give_up_at = min(self._give_up_at, now + _UNATTENDED_STOP_SECONDS)
        self._ranks.tell(self._working, requests.Interrupt(self._number, force=again))

    def resume(self, elapsed: float) -> None:
        """The cell has run for so long under an earlier kernel."""
        self._resuming, self._elapsed = set(self._chosen), elapsed

    async def leave(self) -> None:
        if not self._concluded:
            self._take_events()
            self._view.flush(self._ranks.now(), everything=True)
            self._resuming = set(self._chosen)  # so that nothing more is taken
            await self._receipts.settle()

    @property
    def _running(self) -> frozenset[int]:
        return self._ranks.state.running

    @property
    def _working(self) -> frozenset[int]:
        return self._running.difference(self._raised)

    def _ask_user(self, prompt: events.Prompt) -> None:
        self._view.flush(self._ranks.now(), everything=True)
        if self._ranks.state.background:
            self._notice.show("The cell asks for input: run %ezpz_cluster wait to answer.")
        self.cell.prompts.put(prompt)

    async def _follow(self) -> None:
        ranks, next_tick = self._ranks, self._began + _TICK_SECONDS
        while (self._running or self._resuming) and ranks.now() < self._give_up_at:
            has_events = await ranks.until(lambda: ranks.inbox, next_tick - ranks.now())
            self._take_events()
            now = ranks.now()
            is_urgent = 0 <= now - self._trouble_since < _URGENT_SECONDS
            if not has_events or now >= next_tick:
                self._tick(now)
                next_tick = ranks.now() + _TICK_SECONDS
            if is_urgent:
                next_tick = min(next_tick, ranks.now() + _URGENT_TICK_SECONDS)
        self._take_events()

    def _take_events(self) -> None:
        while self._ranks.inbox:
            self._take(*self._ranks.inbox.popleft(), self._ranks.now())

    def _abandon_updates(self, now: float) -> None:
        gone = {*self._raised, *self._outcome.died} - self._abandoned
        if gone and self._ranks.state.recovers and now >= self._abandon_at:
            self._abandoned |= gone
            self._abandon_at = now + len(self._working) / _NOTICES_A_SECOND
            self._ranks.tell(self._working, requests.Abandon(self._number, sorted(gone)))

    def _take(self, rank: int, event: events.Event, now: float) -> None:
        if isinstance(event, events.Died):
            self._outcome.died.append(rank)
            self._resuming.discard(rank)
            self._view.finish(rank, now)
            self._trouble_since = min(self._trouble_since, now)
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
        elif isinstance(event, events.Prompt):
            self.prompter.add(rank, event, now)
            self.prompter.tick(now, self._running)
        elif isinstance(event, events.Resumed):
            self.prompter.settle(event.key, None)
        elif isinstance(event, events.Raised):
            self._raised[rank] = event.summary
            self._ranks.change.cell_faulted()
            self._trouble_since = min(self._trouble_since, now)
            if len(self._raised) <= _LOGGED_ERRORS:
                self._ranks.log.add(
                    "fault", f"raised {event.summary}" if event.summary else "cut off", [rank]
                )
        elif isinstance(event, events.Finished) and rank not in self._outcome.died:
            self._finished[rank] = event
            self._view.finish(rank, now)
            if event.failure:
                self._raised.setdefault(rank, event.failure.ename)
                self._trouble_since = min(self._trouble_since, now)

    def _tick(self, now: float) -> None:
        outcome, timeout = self._outcome, self.cell.timeout
        self._view.flush(now)
        if self.cell.is_kept:
            self._receipts.tick(now)
        # The chart appears below what was printed before the first step.
        if not self._view.holds_from_before(self._first_metrics):
            self.cell.dashboard.tick()
        if not self._running:
            return
        if timeout and self._elapsed + now - self._began > timeout and not outcome.stopped_by:
            self.stop(f"Stopped by --timeout after {timeout:g} s.", unattended=True)
        if not outcome.stopped_by:
            self.prompter.tick(now, self._running)
        stalled = [self._ranks.state.members[rank].vitals.stalled for rank in self._running]
        if self._trouble_since < math.inf:
            self._abandon_updates(now)
            self._unblocker.tick(now, self._working, bool(outcome.stopped_by), bool(outcome.died))
            busy = updating(self._unblocker.latest, self._working) if outcome.stopped_by else ()
            if self._unblocker.refusal and all(stalled):
                self._give_up_at = now
            elif busy and self._unblocker.spares_updates and now - self._trouble_since > _UPDATE_SECONDS:
                self._waited_for_update = True
                self._notice.show(_WAITING_FOR_UPDATE.format(name_ranks(busy)))
            elif self._working and now - self._trouble_since > _SLOW_SECONDS:
                self._notice.show(self._describe_delay())
                self._waive_if_in_vain(self._unblocker.latest, all(stalled))
        elif not self.prompter.busy:
            self._watch_for_hang(now, any(stalled), all(stalled))

    def _places(self, ranks: Collection[int]) -> dict[int, str]:
        probes = self._unblocker.latest
        return hangs.whereabouts(probes, ranks, hangs.waiting_ranks(probes, ranks))

    def _describe_delay(self) -> str:
        places = hangs.list_by_ranks(self._places(self._working))
        if self._outcome.stopped_by:
            return f"Not stopped yet:\n{places}\nStop again to get the prompt back."
        causes = error_report.describe_deaths(self._ranks, self._outcome.died, with_output=False)
        errors = hangs.by_ranks({rank: text for rank, text in self._raised.items() if text})
        causes += [f"{ranks.capitalize()} raised {summary}" for ranks, summary in errors[:4]]
        return "\n".join([*causes, "The others are finishing their own work, unless you press Stop:", places])

    def _watch_for_hang(self, now: float, any_stalled: bool, all_stalled: bool) -> None:
        if not any_stalled:
            self._end_notice()
            return
        probes = self._hang_prober.poll(now) if now - self._began > _SLOW_SECONDS else None
        if probes and self._waive_if_in_vain(probes, all_stalled):
            return
        if probes and (text := hangs.explain(probes, self._ranks.state.size, self._chosen, self._running)):
            self._view.flush(now, everything=True)
            if not self._notice.text:
                self._ranks.log.add("fault", text)
            self._notice.show(text)

    def _end_notice(self) -> None:
        """A wait that has ended leaves no trace, except in a terminal, which can take nothing back."""
        if self._notice.text.startswith("Some ranks") and not self.cell.output.rich:
            self._notice.show("The ranks went on.")
        self._notice.show("")

    def _waive_if_in_vain(self, probes: Probes, all_stalled: bool) -> bool:
        """Code that updates some shards and not others runs in a script, and so must run in a cell."""
        if not all_stalled or not hangs.votes_in_vain(probes, self._working):
            return False
        self._ranks.tell(self._working, requests.Waive(self._number))
        if _WAIVED not in self._outcome.notes:
            self._outcome.notes.append(_WAIVED)
        return True

    async def _collect_metrics(self) -> None:
        receipts = [(rank, end.receipt) for rank, end in self._finished.items() if end.receipt]
        cut_short = self._outcome.died or self._running
        if (receipts or cut_short) and 0 in self._ranks.state.free and 0 not in self._running:
            seconds = 1.0 if cut_short else _COLLECT_SECONDS
            await self._ranks.poll([0], requests.CollectMetrics(receipts, seconds), seconds + 1)
            self._take_events()

    async def _conclude(self) -> CellResult:
        ranks, outcome, finished = self._ranks, self._outcome, self._finished
        self._concluded = True
        outcome.ran_on, outcome.stuck = self._unblocker.ran_on, self._places(self._running)
        outcome.failures = {
            rank: failure for rank in self._raised if rank in finished and (failure := finished[rank].failure)
        }
        ranks.change.ranks_stuck(dict.fromkeys(outcome.stuck, self._number))
        if outcome.stuck:
            ranks.owner.start(self._unblocker.linger())
        self._note_damage()  # before anything is drawn, since that may raise
        self._close_output()
        self._receipts.close(self._chosen if self.cell.is_kept else ())
        if self._waited_for_update and self._unblocker.spares_updates:
            outcome.notes.append("Stop waited for the update that had begun.")
        if ranks.state.dead:
            ranks.tell(ranks.state.alive if outcome.died else (), requests.CloseGroups(None))
        elif spoilt := [rank for rank, end in sorted(finished.items()) if end.lost_device]:
            outcome.notes.append(repair.give_up_devices(ranks, spoilt))
        elif not ranks.state.stuck and not all(end.has_group for end in finished.values()):
            outcome.notes.append(await repair.reopen(ranks))
        elif outcome.failed and not ranks.state.recovers:
            outcome.notes += [repair.NOT_RECOVERED] if ranks.state.size > 1 else []
        elif outcome.failed and ranks.state.stuck:
            outcome.notes += [f"{self._unblocker.refusal}."] if self._unblocker.refusal else []
        elif outcome.failed:
            outcome.notes += await repair.repair_if_due(ranks)
        if outcome.failed:
            ranks.tell(() if ranks.state.damage else ranks.state.alive, requests.Acknowledge())
            outcome.loses_variables = self.cell.loses_variables
            raise error_report.make_error(outcome, ranks, self.cell.local_names)
        for note in outcome.notes:
            self.cell.output.write(f"{note}\n", "stderr")
        return CellResult(self._chosen, self._view.text, ranks.now() - self._began, self.profile)

    def _note_damage(self) -> None:
        state, closed, ends = self._ranks.state, self._unblocker.closed, self._finished.values()
        if not self._outcome.failed or not state.recovers or state.dead:
            return
        if state.stuck:
            self._ranks.log.add("recovery", "the repair is put off until no rank is stuck")
            self._ranks.change.damaged(Damage(None, True, state.alive))
        elif all(end.has_group and not end.lost_device for end in ends):
            if not closed and any(each.kind == "communication" for each in self._outcome.failures.values()):
                closed = None  # a collective's own time-out closes its group
            self._ranks.change.damaged(Damage(closed, any(end.active for end in ends), self._chosen))

    def _close_output(self) -> None:
        self._view.close(self._ranks.now())
        self.cell.dashboard.close()
        if self._trouble_since == math.inf:
            self._end_notice()
        elif not self._notice.text.startswith("Some ranks"):
            self._notice.show("")  # the error says it all
        if reports := {rank: end.profile for rank, end in sorted(self._finished.items()) if end.profile}:
            from ezpz_nb.profile.result import Profile  # NumPy loads only when a cell is profiled

            self.profile = Profile(reports)
            self.cell.output.display(self.profile._repr_mimebundle_())
