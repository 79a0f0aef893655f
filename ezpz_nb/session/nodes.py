"""Where a cluster's ranks start: beside the kernel, or in a job that it holds from one launch to the next."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from ezpz_nb.daemons.cluster_dir import IDLE_MINUTES
from ezpz_nb.daemons.wire import ContactLost
from ezpz_nb.job.batch import QueueFull
from ezpz_nb.job.schedulers import SCHEDULERS
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import kept
from ezpz_nb.session.ranks import allocating, starting
from ezpz_nb.session.ranks.allocating import HeldJob
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.settings import Settings


class Nodes:
    """Other threads may call `add_job`."""

    def __init__(self) -> None:
        self.held: HeldJob | None = None
        self.own_head: Head | None = None  # in a caretaker: its parent, which starts its later launches too

    def uses_job(self, settings: Settings) -> bool:
        """Whether the ranks go in a job of their own. A kernel that is in a job submits none."""
        if not settings.job:
            return False
        return self.held is not None or not any(each.in_job(os.environ) for each in SCHEDULERS)

    def has_job(self) -> bool:
        return bool(self.held and self.held.head and not self.held.is_lost())

    def complete(self, settings: Settings) -> Settings:
        """Add the held job's request to settings that ask for no job."""
        return replace(settings, job=self.held.request) if self.held and not settings.job else settings

    def describe(self, settings: Settings) -> str:
        """Return what `--dry-run` shows."""
        if head := self._head_for_planning(settings):
            return starting.plan_for(settings, head).describe()
        return allocating.prepare(settings).script.rstrip()

    def check(self, settings: Settings) -> None:
        """Raise the errors that a start would raise, before the running ranks are ended for it."""
        starting.check_folders()
        if not self.uses_job(settings):
            starting.check_job(settings)

    def count_ranks(self, settings: Settings) -> int | None:
        """Raise on a mistake in the flags. Return None if the count depends on a job that has not begun."""
        if head := self._head_for_planning(settings):
            return starting.plan_for(settings, head).world_size
        nodes = settings.launch.nodes_for_ranks(allocating.prepare(settings).request.nodes)
        size = settings.launch.n
        if not size and settings.launch.ppn:
            size = settings.launch.ppn * nodes
        if size:
            settings.for_ranks(size)  # raises if the parallel sizes do not fit
        return size

    def renew(self, settings: Settings, vacate: Callable[[], None] = lambda: None) -> None:
        """Submit a job unless the held one fits. `vacate` ends the ranks, and is not called on a refusal.

        The exception is a queue that has no room for a second job. There the held one is given back first.
        """
        old = self.held
        old_fits = old is not None and old.request == settings.job and not old.is_lost()
        if old_fits or not self.uses_job(settings):
            vacate()
            return
        self.count_ranks(settings)  # so that a mistake shows now, and not after the wait in the queue
        notebook = kept.this_notebook()
        new = HeldJob.new(settings, notebook)
        self.held = new
        try:
            new.submit(settings, notebook)
        except QueueFull:
            self.held = old
            if not (old and old.job.shares_queue_with(new.job)):
                raise
            try:
                vacate()
            finally:
                self.release()
            self.renew(settings)
            return
        except BaseException:
            self.held = old
            raise
        try:
            vacate()
        finally:
            if old:
                old.release()

    def head_for(self, settings: Settings, show: Callable[[str], None]) -> Head:
        """Return the head for a new launch. If that needs a job, submit one and wait for it."""
        if not self.uses_job(settings):
            return self.own_head or Head()
        assert settings.job
        if not self.held:
            show(f"Submitting a job of {settings.job}.")
        self.renew(settings)
        assert self.held
        if not self.held.head:
            try:
                self.held.take_over()
            except UsageError:
                self.leave()
                raise
            self.held.claim(settings, kept.this_notebook())
            self.held.wait(show)
        assert self.held.head
        return self.held.head

    def take_over(self, cluster: kept.KeptCluster, to_end_it: bool = False) -> Head | None:
        """Hold a kept cluster's job, if it has one. Return its head, unless it is queued or unreachable."""
        held = HeldJob.of_earlier_kernel(cluster.record) if cluster.is_in_job else None
        try:
            if held and not cluster.is_queued:
                held.reach()  # before it is held, because a held job that was never reached gets cancelled
            elif held and to_end_it:
                held.take_over()
        except ContactLost as error:
            if not to_end_it:
                raise StartError(f"{error} Try again, or end the job with %ezpz_cluster stop.") from None
        if held and self.held and self.held.job.folder == held.job.folder:
            self.leave()
        self.release()  # a job that is still held from a failed start
        self.held = held
        return held.head if held else Head()

    def after_failed_start(self, give_back: bool, may_go_on: bool) -> str:
        """Hold on to a running job, so that a wrong flag costs no second wait. Return a message."""
        held = self.held
        if not held:
            return ""
        if may_go_on and not held.head:
            self.leave()
            return f"{held.job} stays in the queue: %ezpz_cluster attach finds it."
        if give_back or not self.has_job():
            return self.release()
        return self._describe_idle(held)

    def has_ended(self) -> bool:
        """Whether the job is over, or else out of reach and about to end itself."""
        return bool(self.held and self.held.is_lost())

    def goes_on_unreached(self) -> bool:
        """Whether the connection to the job is lost, though the scheduler says that it has not finished."""
        return bool(self.held and self.held.is_lost() and not self.held.job.status().finished)

    def release(self) -> str:
        """Give the job back, and return a message that says so."""
        held = self.held
        self.held = None
        return held.release() if held else ""

    def leave(self) -> None:
        """Let a kept job go on without this kernel."""
        held = self.held
        self.held = None
        if held:
            held.leave()

    def add_job(self, status: ClusterStatus) -> ClusterStatus:
        held = self.held
        if not held:
            return status
        if held.is_lost():
            return replace(status, job=f"{held.job} has ended, or cannot be reached.", time_left=None)
        if not held.head:
            return replace(status, job=held.news)
        if status.state == "stopped":
            return replace(status, job=self._describe_idle(held))
        return replace(status, job=f"In {held.job}.")

    def _describe_idle(self, held: HeldJob) -> str:
        return (
            f"{held.job} is held without ranks, for {IDLE_MINUTES} minutes at most: "
            "%ezpz_cluster start uses it, and %ezpz_cluster stop gives it back."
        )

    def _head_for_planning(self, settings: Settings) -> Head | None:
        """Return None if these settings need a job that is not running yet."""
        if not self.uses_job(settings):
            return Head()
        if self.held and self.has_job() and self.held.request == settings.job:
            return self.held.head
        return None
