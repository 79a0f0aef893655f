"""One cell on its way: a thread of its own takes the ranks' events and sees the cell to its end.

The notebook's thread only waits, so Stop cannot leave this state half changed, and a background cell is
a cell that nobody waits for.
"""

from __future__ import annotations

import getpass
import math
import queue
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from ezpz_nb.notebook.execution.prompting import Prompter
from ezpz_nb.notebook.output.cell_view import CellView
from ezpz_nb.notebook.output.target import Notice, Output
from ezpz_nb.notebook.ranks.state import World
from ezpz_nb.notebook.recovery import error_report, hangs, repair
from ezpz_nb.notebook.recovery.probing import Prober
from ezpz_nb.notebook.recovery.unblock import Rescue
from ezpz_nb.protocol import events
from ezpz_nb.protocol.errors import CellInterrupted

_TICK_SECONDS = 0.05
_SLOW_SECONDS = 1.5  # after this long, say who has not ended yet
_SECOND_STOP_SECONDS = 1.0
_UNATTENDED_STOP_SECONDS = 10.0
_COLLECT_SECONDS = 30.0


@dataclass(frozen=True)
class CellResult:
    """A cell that succeeded. `text` is its output as the notebook shows it."""

    ranks: tuple[int, ...]
    text: str
    seconds: float
    profile: Any = None


class RunningCell:
    def __init__(
        self,
        world: World,
        cell: int,
        ranks: tuple[int, ...],
        output: Output,
        dashboard: Any,
        local_names: Container[str] = (),
        timeout: float | None = None,
    ) -> None:
        self.ranks = ranks
        self.running = set(ranks)
        self.background = False
        self.reported = False  # whether the user has been given its outcome
        self.stopped_at: float | None = None
        self.sent = threading.Event()
        self.done = threading.Event()
        self.result: CellResult | None = None
        self.error: BaseException | None = None
        self.profile: Any = None
        self._world, self._cell, self._output, self._dashboard = world, cell, output, dashboard
        self._local_names = local_names
        self._timeout = timeout
        self._began = time.monotonic()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._for_waiter: queue.SimpleQueue[events.Prompt | None] = queue.SimpleQueue()
        self._view = CellView(output, ranks, world.folder.path / f"cell-{cell}.log", world.size > 1)
        self._notice = Notice(output)
        self._rescue = Rescue(world, cell)
        self._hang_prober = Prober(world, 1.0)
        self._prompter = Prompter(world.link, self._ask_user)
        self._outcome = error_report.Outcome()
        self._raised: dict[int, str] = {}
        self._finished: dict[int, events.Finished] = {}
        self._trouble_since: float | None = None
        self._give_up_at = self._first_metrics = math.inf

    def start(self, send: Callable[[], None], on_end: Callable[[RunningCell], None]) -> None:
        """`send` makes the ranks run the cell, or tell how they ended it."""
        self._world.listener = lambda rank, event: self._inbox.put(lambda: self._take(rank, event))
        threading.Thread(
            target=self._coordinate, args=(send, on_end), name="ezpz_nb cell", daemon=True
        ).start()

    def stop(self, unattended: bool = False) -> None:
        self._inbox.put(lambda: self._stop("Stopped.", unattended))

    def wait(self) -> CellResult:
        """Block until the cell ends, passing on Stop and answering requests for input."""
        self.background, stops = False, 0
        while not self.done.is_set():
            try:
                # A repair that hangs must not take the prompt for good either.
                prompt = self._for_waiter.get(timeout=None if stops < 2 else 3 * _SECOND_STOP_SECONDS)
                if prompt:
                    self._answer(prompt)
            except KeyboardInterrupt:
                stops += 1
                self.stopped_at = self.stopped_at or time.time()
                self.stop()
            except queue.Empty:
                self.background = True
                raise CellInterrupted(
                    "The ranks are still recovering. Use %ezpz_cluster wait, or %ezpz_cluster restart."
                ) from None
        self.reported = True
        if self.error:
            raise self.error
        assert self.result
        return self.result

    def _answer(self, prompt: events.Prompt) -> None:
        try:
            text = getpass.getpass(prompt.text) if prompt.kind == "password" else input(prompt.text)
        except (EOFError, NotImplementedError, OSError):  # nbconvert, or a script without a terminal
            text = None
        self._inbox.put(lambda: self._prompter.settle(prompt.key, text))

    def _ask_user(self, prompt: events.Prompt) -> None:
        self._view.flush(time.monotonic(), everything=True)
        if self.background:
            self._notice.show("The cell asks for input: run %ezpz_cluster wait to answer.")
        self._for_waiter.put(prompt)

    def _coordinate(self, send: Callable[[], None], on_end: Callable[[RunningCell], None]) -> None:
        try:
            send()
            self.sent.set()
            self._follow()
            self._conclude()
        except BaseException as error:
            self.error = error
            self._world.stuck.update(dict.fromkeys(self.running, self._cell))
        try:
            if self.error and self.background:
                self._output.write(f"{getattr(self.error, 'report', None) or self.error}\n", "stderr")
        finally:
            self._world.listener = None
            on_end(self)
            self.sent.set()
            self.done.set()
            self._for_waiter.put(None)

    def _follow(self) -> None:
        for rank in self.running & set(self._world.dead):
            self._take(rank, self._world.dead[rank])
        next_tick = time.monotonic() + _TICK_SECONDS
        while self.running and (now := time.monotonic()) < self._give_up_at:
            if now >= next_tick:
                self._tick(now)
                next_tick = time.monotonic() + _TICK_SECONDS
            try:
                self._inbox.get(timeout=max(0, next_tick - time.monotonic()))()
            except queue.Empty:
                continue

    def _take(self, rank: int, event: events.Event) -> None:
        now = time.monotonic()
        if isinstance(event, events.Died):
            self._outcome.died.append(rank)
            self._leave(rank, now)
            self._trouble_since = self._trouble_since or now
        elif not isinstance(event, events.CellEvent) or event.cell != self._cell:
            return
        elif isinstance(event, (events.Text, events.Display, events.Clear)):
            self._view.add(rank, event, now)
        elif isinstance(event, events.Metrics):
            self._first_metrics = min(self._first_metrics, now)
            self._dashboard.feed(event.payload)
        elif isinstance(event, events.Prompt):
            self._prompter.add(rank, event, now)
            self._prompter.tick(now, self.running)
        elif isinstance(event, events.Resumed):
            self._prompter.settle(event.key, None)
        elif isinstance(event, events.Raised):
            self._raised[rank] = event.summary
            self._trouble_since = self._trouble_since or now
        elif isinstance(event, events.Finished) and rank in self.running:
            self._finished[rank] = event
            self._leave(rank, now)
            if event.failure:
                self._raised.setdefault(rank, event.failure.ename)
                self._trouble_since = self._trouble_since or now

    def _leave(self, rank: int, now: float) -> None:
        self.running.discard(rank)
        self._view.finish(rank, now)

    def _stop(self, reason: str, unattended: bool) -> None:
        now = time.monotonic()
        if self._outcome.stopped_by:
            self._give_up_at = min(self._give_up_at, now + _SECOND_STOP_SECONDS)
        else:
            self._outcome.stopped_by, self._trouble_since = reason, now
        if unattended:  # nobody is there to press Stop again
            self._give_up_at = min(self._give_up_at, now + _UNATTENDED_STOP_SECONDS)
        self._world.link.tell(self.running - set(self._raised), "interrupt", cell=self._cell)

    def _tick(self, now: float) -> None:
        self._view.flush(now)
        # The chart appears below what was printed before the first step.
        if not self._view.holds_from_before(self._first_metrics):
            self._dashboard.tick()
        if self._timeout and now - self._began > self._timeout and not self._outcome.stopped_by:
            self._stop(f"Stopped by --timeout after {self._timeout:g} s.", unattended=True)
        if not self._outcome.stopped_by:
            self._prompter.tick(now, self.running)
        if self._trouble_since:
            working = self.running - set(self._raised)
            self._rescue.tick(now, working, bool(self._outcome.stopped_by), bool(self._outcome.died))
            if self._rescue.refusal and all(self._world.members[rank].stalled for rank in self.running):
                self._give_up_at = now
            elif working and now - self._trouble_since > _SLOW_SECONDS:
                self._notice.show(self._describe_delay(working))
        elif not self._prompter.busy:
            self._watch_for_hang(now)

    def _places(self, ranks: set[int]) -> dict[int, str]:
        snapshot = self._rescue.latest
        return hangs.whereabouts(snapshot, ranks, hangs.waiting_ranks(snapshot, ranks))

    def _describe_delay(self, working: set[int]) -> str:
        places = hangs.list_by_ranks(self._places(working))
        if self._outcome.stopped_by:
            return f"Not stopped yet:\n{places}\nStop again to get the prompt back."
        causes = error_report.describe_deaths(self._world, self._outcome.died, with_output=False)
        causes += [
            f"{ranks.capitalize()} raised {summary}"
            for ranks, summary in hangs.by_ranks({rank: text for rank, text in self._raised.items() if text})[
                :4
            ]
        ]
        return "\n".join([*causes, "The others are finishing their own work, unless you press Stop:", places])

    def _watch_for_hang(self, now: float) -> None:
        if not any(self._world.members[rank].stalled for rank in self.running):
            if self._notice.text:
                self._notice.show("Some ranks had to wait for the others, and went on.")
            return
        snapshot = self._hang_prober.poll(now) if now - self._began > _SLOW_SECONDS else None
        if snapshot and (text := hangs.explain(snapshot, self._world.size, self.ranks, self.running)):
            self._view.flush(now, everything=True)
            self._notice.show(text)

    def _conclude(self) -> None:
        world, outcome = self._world, self._outcome
        outcome.stuck = self._places(self.running)
        world.stuck.update(dict.fromkeys(self.running, self._cell))
        self._collect_metrics()
        self._view.close(time.monotonic())
        self._dashboard.close()
        if self._notice.text and (self._trouble_since and not self._notice.text.startswith("Some ranks")):
            self._notice.show("")  # the error says it all
        elif self._notice.text and not outcome.failed and not self._raised:
            self._notice.show("Some ranks had to wait for the others, and went on.")
        self._show_profile()
        finished = self._finished
        outcome.failures = {
            rank: failure for rank in self._raised if rank in finished and (failure := finished[rank].failure)
        }
        outcome.ran_on = self._rescue.ran_on
        self._recover()
        if outcome.failed:
            self.error = error_report.make_error(outcome, world, self._local_names)
        else:
            for note in outcome.notes:
                self._output.write(f"{note}\n", "stderr")
            self.result = CellResult(
                self.ranks, self._view.text, time.monotonic() - self._began, self.profile
            )

    def _collect_metrics(self) -> None:
        receipts = {rank: end.receipt for rank, end in self._finished.items() if end.receipt}
        if 0 in self._world.free and (receipts or self._outcome.died or self.running):
            seconds = 1.0 if self._outcome.died or self.running else _COLLECT_SECONDS
            self._world.link.ask([0], "collect_metrics", receipts=receipts, timeout=seconds).within(
                seconds + 1
            )
        while not self._inbox.empty():
            self._inbox.get()()
        for rank in set(self._outcome.stuck) - self.running:  # it ended at the last moment
            del self._outcome.stuck[rank]
            self._world.stuck.pop(rank, None)

    def _show_profile(self) -> None:
        if reports := {rank: end.profile for rank, end in sorted(self._finished.items()) if end.profile}:
            from ezpz_nb.notebook.profiles import make_profile

            self.profile = make_profile(reports)
            self._output.display(self.profile._repr_mimebundle_())

    def _recover(self) -> None:
        world, outcome, damage = self._world, self._outcome, self._rescue.damage
        if world.dead:
            if outcome.died:
                world.link.tell(world.alive, "close_groups", names=None)
        elif lost := [rank for rank, end in sorted(self._finished.items()) if end.lost_device]:
            outcome.notes.append(repair.give_up_devices(world, lost))
        elif not world.stuck and not all(end.has_group for end in self._finished.values()):
            outcome.notes.append(repair.reopen(world))
        elif outcome.failed and not world.recovers:
            outcome.notes += [repair.NOT_RECOVERED] if world.size > 1 else []
        elif outcome.failed:
            damage.active = bool(world.stuck) or any(end.active for end in self._finished.values())
            closed = damage.closed or damage.everything_closed
            if not closed and any(failure.kind == "communication" for failure in outcome.failures.values()):
                damage.everything_closed = True  # a collective's own time-out closes its group
            if world.stuck:
                damage.everything_closed = True
                world.damage = damage
                outcome.notes += [f"{self._rescue.refusal}."] if self._rescue.refusal else []
            else:
                outcome.notes += repair.recover(world, damage, self.ranks)
