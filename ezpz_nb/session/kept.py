"""The clusters that have outlived their kernel: which notebook each belongs to, and what state it is in."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ezpz_nb.daemons.cluster_dir import ClusterDir, all_folders, find_process, queued_job_folders
from ezpz_nb.daemons.wire import ContactLost
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.session.ranks import attaching
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.head import Head, JobHead
from ezpz_nb.session.ranks.owner import shared_owner
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.shell import is_same_notebook, this_notebook
from ezpz_nb.views.status import format_time_left

_ANSWER_SECONDS = 1.5
_ended: set[str] = set()  # clusters whose job has ended, so that the panel does not ask the scheduler again


@dataclass(frozen=True)
class KeptCluster:
    folder: ClusterDir
    record: dict[str, Any]

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def size(self) -> int:
        return len(self.record["members"])

    @property
    def settings(self) -> Settings:
        return Settings.from_json(self.record["settings"])

    @property
    def is_queued(self) -> bool:
        """Whether its kernel went before its job began, so that it has no ranks yet."""
        return not self.size

    @property
    def is_in_job(self) -> bool:
        return bool(self.record.get("job"))

    @property
    def job(self) -> BatchJob | None:
        """The job that was submitted for it, if any."""
        return BatchJob.open(Path(self.record["job"])) if self.is_in_job else None

    @property
    def notebook(self) -> str | None:
        return self.record.get("notebook", {}).get("path")

    @property
    def is_ours(self) -> bool:
        """Whether this very notebook had it last."""
        return is_same_notebook(this_notebook(), self.record.get("notebook"))

    @property
    def seconds_left(self) -> float:
        ends = self.folder.lease_end()
        return 60.0 * self.record["settings"]["keep"] if ends is None else max(0.0, ends - time.time())

    @property
    def _is_on_this_host(self) -> bool:
        return self.record["host"] == socket.gethostname()

    def is_waiting(self) -> bool:
        """Whether it has no kernel. For a job this asks its head or the scheduler, which can take seconds."""
        if not self.record["settings"]["keep"] or self.name in _ended:
            return False
        if not self.is_in_job:
            is_running = self._is_on_this_host and find_process(self.record["supervisor"]) is not None
            return is_running and not self.folder.holder("kernel") and self.seconds_left > 0
        try:
            if self.is_queued:
                return self._is_left_in_queue()
            with contextlib.closing(self._head()) as head:
                return head.call("is_waiting", self.folder)
        except ContactLost:
            return not self._has_ended() and self.is_ours
        except UsageError:  # its job's record has been removed, or cannot be read
            return False

    def _is_left_in_queue(self) -> bool:
        if self._is_on_this_host:
            kernel_has_gone = not self.folder.holder("submitter")
        else:  # the guard on that host notes a deadline when the kernel goes
            kernel_has_gone = self.folder.lease_end() is not None
        return kernel_has_gone and self.seconds_left > 0 and not self._has_ended()

    def _has_ended(self) -> bool:
        """Ask the scheduler, because a job that was killed leaves its cluster's record behind."""
        job = self.job
        if not job:
            return False
        status = job.status()
        # A job has no id if its kernel went during the submission, which the scheduler may yet accept.
        if not status.finished or not job.job_id:
            return False
        _ended.add(self.name)
        # A job that this scheduler does not know may belong to another machine that shares the home folder.
        if status.job_id or job.host == socket.gethostname():
            self.folder.retire()
        return True

    def _head(self) -> Head:
        job = self.job
        head = JobHead.reach(job, _ANSWER_SECONDS) if job else Head()
        head.call_seconds = _ANSWER_SECONDS
        return head

    def state(self) -> str:
        """Ask the ranks, without taking them over."""
        ranks = Ranks(shared_owner(), EventLog())
        try:
            if self.is_queued and (job := self.job):
                return _describe_queued(job)
            with contextlib.closing(self._head()) as head:
                _, hellos = attaching.connect(ranks, self.folder, head, seconds=_ANSWER_SECONDS)
                dead = sorted(ranks.state.dead)
                ranks.owner.call(ranks.disconnect)
        except EzpzError:
            return "state unknown"
        if dead:
            return f"{name_ranks(dead)} dead"
        if any(hello["busy"] for hello in hellos.values()):
            return "running a cell"
        return "idle" if len(hellos) == self.size else "not all answering"

    def describe(self) -> str:
        whose = self.notebook or f"a kernel in {self.record['cwd']}"
        if self.is_ours:
            whose = "this notebook"
        if self.is_queued:
            ranks = "no ranks yet"
        else:
            ranks = "1 rank" if self.size == 1 else f"{self.size} ranks"
            if job := self.job:
                ranks += f" in {job}"
        left = format_time_left(self.seconds_left)
        return f"{self.name} of {whose} ({ranks}, {self.state()}, kept for another {left})"

    def attach_hint(self, among: Sequence[KeptCluster]) -> str:
        """Say how to attach. The command needs no name if this is the notebook's only one `among` those."""
        own = [each for each in among if each.is_ours]
        name = "" if own == [self] else f" {self.name}"
        return f"The kept cluster {self.describe()} is waiting: %ezpz_cluster attach{name} takes it over."


def _describe_queued(job: BatchJob) -> str:
    status = job.status()
    if status.running is None:  # the scheduler does not answer
        return f"{job} was submitted"
    return f"{job} is running" if status.running else f"{job} {status}"


def recorded() -> list[KeptCluster]:
    """Return every cluster that has a record, waiting or not; oldest first."""
    folders = [*all_folders(), *queued_job_folders()]
    return [KeptCluster(folder, record) for folder in folders if (record := folder.read_record())]


def waiting() -> list[KeptCluster]:
    """Return those of this host, or of a job that a cell submitted, that have no kernel; oldest first."""
    return [each for each in recorded() if each.is_waiting()]


def all_ours() -> list[KeptCluster]:
    """Like `waiting`, for this notebook. Every start calls it, so it contacts no other notebook's job."""
    return [each for each in recorded() if each.is_ours and each.is_waiting()]


def ours() -> KeptCluster | None:
    """Return the latest of `all_ours`."""
    own = all_ours()
    return own[-1] if own else None


def mention() -> str:
    """Say which clusters are waiting, and how to attach to them. The text is empty if none is."""
    found = waiting()
    return "\n".join(each.attach_hint(found) for each in found)


def fate_of(outcome: object) -> str:
    """Say what has become of a cell that an earlier kernel began."""
    if isinstance(outcome, Exception):
        return "was stopped" if isinstance(outcome, CellInterrupted) else "has failed"
    return "has ended" if outcome else "goes on in the background"


def choose(name: str | None) -> KeptCluster:
    kept = waiting()
    if not kept:
        raise UsageError(
            "No kept cluster is waiting on this host: start one with %ezpz_cluster start --keep MINUTES."
        )
    chosen = [each for each in kept if each.name == name] if name else _default_choices(kept)
    if len(chosen) != 1:
        choices = "".join(f"\n  {each.describe()}" for each in kept)
        raise UsageError(f"Say which cluster, with %ezpz_cluster attach NAME:{choices}")
    return chosen[0]


def _default_choices(kept: list[KeptCluster]) -> list[KeptCluster]:
    """Return those that `attach` with no name may mean."""
    if own := [each for each in kept if each.is_ours]:
        return own
    # If either notebook's path is unknown, as under plain Python, the working directories are compared.
    here = this_notebook()
    nameless = [each for each in kept if not each.notebook or not here["path"]]
    in_same_folder = [each for each in nameless if each.record["cwd"] == working_dir()]
    if in_same_folder or here["kernel"]:
        return in_same_folder
    return nameless
