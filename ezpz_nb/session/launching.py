"""Launches a session's ranks, and shows the wait for a job, the count of ranks, and how the start ended."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Mapping
from functools import partial

from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.protocol.errors import EzpzError, StartError
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.session import ending, stopping
from ezpz_nb.session.execution.waiting import kernel_is_restarting
from ezpz_nb.session.output.target import Notice, current_output
from ezpz_nb.session.ranks import starting
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.session import Session
from ezpz_nb.session.snapshots.autosave import Autosaver


def launch(session: Session, settings: Settings, fork_server: str | None = None) -> None:
    """Return with new ranks ready; or raise, and leave no process. `fork_server` names one to use again."""
    _Launching(session, settings).run(fork_server)


def adopt(session: Session, settings: Settings) -> None:
    """Begin what goes on beside ranks that were just started or attached, such as autosave."""
    ranks = session.ranks
    session.settings = settings
    session.log.copy_to(ranks.transport.directory if settings.keep else None)
    session.snapshots.begin(ranks)
    Autosaver(session.coordinator, session.snapshots, settings, current_output()).start()
    ending.watch(session)
    session.exit_handler = partial(stopping.at_exit, session, os.getpid())
    atexit.register(session.exit_handler)

    def find_job_end() -> None:
        with contextlib.suppress(EzpzError):
            ranks.owner.post(partial(ranks.change.job_end_found, ranks.transport.job_end()))

    threading.Thread(target=find_job_end, daemon=True).start()  # the scheduler may take seconds


class _Launching:
    def __init__(self, session: Session, settings: Settings) -> None:
        self._session = session
        self._settings = settings
        self._ranks = session.new_ranks()
        self._output = current_output()
        self._progress = Notice(self._output)
        self._had_job = session.nodes.has_job()

    def run(self, fork_server: str | None) -> None:
        ranks = self._ranks
        ranks.log.add("cluster", f"starting, with {self._settings.describe()}")
        try:
            ranks.owner.call(ranks.change.start_began)
            head = self._session.nodes.head_for(self._settings, self._show_wait)
            began = time.monotonic()
            notebook = self._session.snapshots.notebook
            plan, replies = starting.start(
                ranks, self._settings, self._show_count, head, notebook, fork_server
            )
        except BaseException as error:
            ranks.owner.call(ranks.change.stopped)
            if fuller_error := self._handle_failure(error):
                raise fuller_error from None
            raise
        adopt(self._session, self._settings)
        self._report(plan, replies, head, time.monotonic() - began)

    def _show(self, text: str, at_most_every: float = 0.0) -> None:
        if self._ranks.state.phase == "cancelling":  # the side panel asked for that
            raise KeyboardInterrupt
        self._progress.show(text, at_most_every)

    def _show_wait(self, text: str) -> None:
        if text != self._progress.text:
            self._ranks.log.add("cluster", text)
        self._show(text)

    def _show_count(self, plan: LaunchPlan, count: int) -> None:
        self._show(f"Starting: {count} of {plan.world_size} ranks", at_most_every=0.25)

    def _handle_failure(self, error: BaseException) -> EzpzError | None:
        """Log the error, and hold or give back the job. Return a fuller error, if there is more to say."""
        # The command is in the log already, without the values of --env.
        lines = [line for line in str(error).splitlines() if not line.startswith("Command: ")]
        self._ranks.log.add("fault", "\n".join([f"the start ended with {type(error).__name__}", *lines]))
        was_stopped = isinstance(error, KeyboardInterrupt)
        job_note = ""
        if self._session.nodes.uses_job(self._settings):
            self._progress.show("")
            give_back = was_stopped and not self._had_job
            may_go_on = was_stopped and bool(self._settings.keep) and kernel_is_restarting()
            job_note = self._session.nodes.after_failed_start(give_back, may_go_on)
        if was_stopped:
            was_in_queue = job_note and not self._ranks.state.size
            ended = "" if was_in_queue else ", and its processes have been ended"
            return StartError(f"The start was stopped{ended}. {job_note}".strip())
        if job_note and isinstance(error, EzpzError):
            return type(error)(f"{str(error).rstrip()}\n{job_note}")
        return None

    def _report(
        self, plan: LaunchPlan, replies: Mapping[int, HelloReply], head: Head, seconds: float
    ) -> None:
        devices = "/".join(sorted({reply["device"].partition(":")[0] for reply in replies.values()}))
        backend = replies[0]["backend"]
        self._progress.show(f"Cluster ready: {plan.summary()} ({devices}, {backend}), in {seconds:.1f} s.")
        notes = []
        if job := head.job:
            notes.append(f"{job} ({job.request}) runs until %ezpz_cluster stop gives it back.")
        elif self._settings.job:
            notes.append(
                f"This kernel is in {plan.allocation}, so the ranks use that, and no job was submitted."
            )
        notes.extend(plan.notes)
        printed = []
        for reply in replies.values():
            printed += [*reply["output"].splitlines(), *reply["limits"]]
        notes.append("\n".join(dict.fromkeys(printed)))  # each line once
        for note in notes:
            if note:
                self._output.write(f"{note}\n")
