"""Where a cluster's ranks start: beside the kernel, or in a job that it holds from one launch to the next."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from ezpz_nb.job.schedulers import SCHEDULERS
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import kept
from ezpz_nb.session.ranks import allocating, starting
from ezpz_nb.session.ranks.allocating import IDLE_MINUTES, HeldJob
from ezpz_nb.session.ranks.head import ContactLost, Head
from ezpz_nb.session.ranks.settings import Settings


class Nodes:
    """Other threads may call `add_job`."""

    def __init__(self) -> None:
        self.held: HeldJob | None = None

    def uses_job(self, settings: Settings) -> bool:
        """Whether the ranks go in a job of their own. A kernel that is in a job submits none."""
        return bool(settings.job and (self.held or not any(each.in_job(os.environ) for each in SCHEDULERS)))

    def has_job(self) -> bool:
        return bool(self.held and self.held.head and not self.held.is_lost())

    def complete(self, settings: Settings) -> Settings:
        """Flags that name no job mean the one that is held, or another like it."""
        return replace(settings, job=self.held.request) if self.held and not settings.job else settings

    def describe(self, settings: Settings) -> str:
        """What `--dry-run` shows."""
        if not self.uses_job(settings):
            return starting.plan_for(settings).describe()
        if head := self._head_if_ready(settings):
            return head.call(starting.plan_for, settings).describe()
        return allocating.prepare(settings).script.rstrip()

    def check(self, settings: Settings) -> None:
        """Raise what a start would, before running ranks are ended for it."""
        starting.check_folders()
        if not self.uses_job(settings):
            starting.check_job(settings)

    def count_ranks(self, settings: Settings) -> int | None:
        """Raise on a mistake in the flags. None says that it depends on a job to come."""
        if not self.uses_job(settings):
            return starting.plan_for(settings).world_size
        if head := self._head_if_ready(settings):
            return head.call(starting.plan_for, settings).world_size
        launch, nodes = settings.launch, allocating.prepare(settings).request.nodes
        if size := launch.n or (launch.ppn and launch.ppn * nodes):
            settings.for_ranks(size)
        return size

    def renew(self, settings: Settings, vacate: Callable[[], None] = lambda: None) -> None:
        """Submit a job unless the held one serves. `vacate` ends the ranks, once nothing can be refused."""
        old, notebook = self.held, kept.this_notebook()
        if not self.uses_job(settings) or (old and old.request == settings.job and not old.is_lost()):
            vacate()
            return
        self.count_ranks(settings)  # a mistake must not wait its turn in the queue
        new = self.held = HeldJob.new(settings, notebook)
        try:
            new.submit(settings, notebook)
        except BaseException:
            self.held = old
            raise
        try:
            vacate()
        finally:
            if old:
                old.release()

    def head_for(self, settings: Settings, show: Callable[[str], None]) -> Head:
        """Wait for the job, if it takes one."""
        if not self.uses_job(settings):
            return Head()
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
        return self.held.follow_kernel()

    def take_over(self, cluster: kept.KeptCluster, to_end_it: bool = False) -> Head | None:
        """Hold a kept cluster's job, if it has one. Return the way to its ranks, if there is one."""
        held = HeldJob.of_earlier_kernel(cluster.record) if cluster.is_in_job else None
        try:
            if held and not cluster.is_queued:
                held.reach()  # first: a job that is held and was never reached is there to be cancelled
            elif held and to_end_it:
                held.take_over()
        except ContactLost as error:
            if not to_end_it:
                raise StartError(f"{error} Try again, or end the job with %ezpz_cluster stop.") from None
        if held and self.held and self.held.job.folder == held.job.folder:
            self.leave()
        self.release()  # one that a failed start has left
        self.held = held
        return held.head if held else Head()

    def after_failed_start(self, give_back: bool, may_go_on: bool) -> str:
        """Hold on to a job that runs, so that a wrong flag does not cost the wait again. Say so."""
        held = self.held
        if not held:
            return ""
        if may_go_on and not held.head:
            self.leave()
            return f"{held.job} stays in the queue: %ezpz_cluster attach finds it."
        return self.release() if give_back or not held.head or held.is_lost() else self.idle_note()

    def has_ended(self) -> bool:
        """Whether the job is over, or else out of reach and about to end itself."""
        return bool(self.held and self.held.is_lost())

    def goes_on_unreached(self) -> bool:
        return bool(self.held and self.held.is_lost() and not self.held.job.status().finished)

    def release(self) -> str:
        """Give the job back, and say so."""
        held, self.held = self.held, None
        return held.release() if held else ""

    def leave(self) -> None:
        """Let a kept job go on without this kernel."""
        held, self.held = self.held, None
        if held:
            held.leave()

    def add_job(self, status: ClusterStatus) -> ClusterStatus:
        if not (held := self.held):
            return status
        if held.is_lost():
            return replace(status, job=f"{held.job} has ended, or cannot be reached.", time_left=None)
        if not held.head:
            return replace(status, job=held.news)
        return replace(status, job=self.idle_note() if status.state == "stopped" else f"In {held.job}.")

    def idle_note(self) -> str:
        return (
            f"{self.held and self.held.job} is held without ranks, for {IDLE_MINUTES} minutes at most: "
            "%ezpz_cluster start uses it, and %ezpz_cluster stop gives it back."
        )

    def _head_if_ready(self, settings: Settings) -> Head | None:
        held = self.held
        return held.follow_kernel() if held and self.has_job() and held.request == settings.job else None
