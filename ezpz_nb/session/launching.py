"""One start as the user sees it: the wait for a job, the count of ranks, and how it ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.protocol.errors import EzpzError, StartError
from ezpz_nb.protocol.replies import Greeting
from ezpz_nb.session.execution.waiting import kernel_is_restarting
from ezpz_nb.session.nodes import Nodes
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.session.ranks import starting
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.settings import Settings


class Start:
    def __init__(self, ranks: Ranks, nodes: Nodes, settings: Settings, output: Output) -> None:
        self._ranks, self._nodes, self._settings, self._output = ranks, nodes, settings, output
        self._progress = Notice(output)
        self._had_job = nodes.has_job()

    def run(self, adopt: Callable[[], None]) -> None:
        """Call `adopt` as soon as the ranks are ready; or raise, and leave no process."""
        ranks = self._ranks
        ranks.log.add("cluster", f"starting, with {self._settings.describe()}")
        try:
            ranks.owner.call(ranks.change.start_began)
            head = self._nodes.head_for(self._settings, self._show_wait)
            began = time.monotonic()
            plan, greetings = starting.start(ranks, self._settings, self._show_count, head)
        except BaseException as error:
            ranks.owner.call(ranks.change.stopped)
            if told := self._failure(error):
                raise told from None
            raise
        adopt()
        self._report(plan, greetings, head, time.monotonic() - began)

    def _show(self, text: str, at_most_every: float = 0.0) -> None:
        if self._ranks.state.phase == "cancelling":
            raise KeyboardInterrupt
        self._progress.show(text, at_most_every)

    def _show_wait(self, text: str) -> None:
        if text != self._progress.text:
            self._ranks.log.add("cluster", text)
        self._show(text)

    def _show_count(self, plan: LaunchPlan, count: int) -> None:
        self._show(f"Starting: {count} of {plan.world_size} ranks", at_most_every=0.25)

    def _failure(self, error: BaseException) -> EzpzError | None:
        """Return the error to raise in its place, if there is more to say."""
        # The command is in the log already, without the values of --env.
        lines = [line for line in str(error).splitlines() if not line.startswith("Command: ")]
        self._ranks.log.add("fault", "\n".join([f"the start ended with {type(error).__name__}", *lines]))
        is_stop, of_job = isinstance(error, KeyboardInterrupt), ""
        if self._nodes.uses_job(self._settings):
            self._progress.show("")
            may_go_on = is_stop and bool(self._settings.keep) and kernel_is_restarting()
            of_job = self._nodes.after_failed_start(is_stop and not self._had_job, may_go_on)
        if is_stop:
            ended = ", and its processes have been ended" if self._ranks.state.size or not of_job else ""
            return StartError(f"The start was stopped{ended}. {of_job}".strip())
        if of_job and isinstance(error, EzpzError):
            return type(error)(f"{str(error).rstrip()}\n{of_job}")
        return None

    def _report(
        self, plan: LaunchPlan, greetings: Mapping[int, Greeting], head: Head, seconds: float
    ) -> None:
        devices = "/".join(sorted({each["device"].partition(":")[0] for each in greetings.values()}))
        ready = f"Cluster ready: {plan.summary()} ({devices}, {greetings[0]['backend']}), in {seconds:.1f} s."
        self._progress.show(ready)
        of_job = ""
        if job := head.job:
            of_job = f"{job} ({job.request}) runs until %ezpz_cluster stop gives it back."
        elif self._settings.job:
            of_job = f"This kernel is in {plan.allocation}, so the ranks use that, and no job was submitted."
        printed = (
            line for each in greetings.values() for line in (*each["output"].splitlines(), *each["limits"])
        )
        for note in filter(None, (of_job, *plan.notes, "\n".join(dict.fromkeys(printed)))):
            self._output.write(f"{note}\n")
