"""The clusters that have outlived their kernel: whose they are, and how they stand."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.session.ranks import allocating, attaching
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.cluster_dir import ClusterDir, all_folders, find_process, job_folders
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.head import ContactLost, Head
from ezpz_nb.session.ranks.owner import shared_owner
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.shell import this_notebook
from ezpz_nb.views.status import format_time_left

_LOOK_SECONDS = 1.5
_STANDINGS = {True: "is running", None: "was submitted"}
_ended: set[str] = set()  # by the scheduler's word, which the panel must not ask for every second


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
        """The one that was submitted for it."""
        return BatchJob.open(Path(self.record["job"])) if self.is_in_job else None

    @property
    def notebook(self) -> str | None:
        return self.record.get("notebook", {}).get("path")

    @property
    def is_ours(self) -> bool:
        """Whether this very notebook had it last."""
        theirs = self.record.get("notebook", {})
        return any(value and value == theirs.get(key) for key, value in this_notebook().items())

    @property
    def seconds_left(self) -> float:
        ends = self.folder.lease_end()
        return 60.0 * self.record["settings"]["keep"] if ends is None else max(0.0, ends - time.time())

    def is_waiting(self) -> bool:
        """For one in a job this asks its first node or the scheduler, which can take seconds."""
        if not self.record["settings"]["keep"] or self.name in _ended:
            return False
        is_here = self.record["host"] == socket.gethostname()
        if not self.is_in_job:
            return is_here and _is_unowned(self.folder, self.record["supervisor"])
        try:
            if self.is_queued:
                is_left = not self.folder.holder("owner") if is_here else self.folder.lease_end()
                return bool(is_left and self.seconds_left) and not self._has_ended()
            with self._head() as head:
                return head.call(_is_unowned, self.folder, self.record["supervisor"])
        except ContactLost:
            return not self._has_ended() and self.is_ours
        except UsageError:  # its job's record has been removed or damaged
            return False

    def _has_ended(self) -> bool:
        """Ask the scheduler. A job that was killed has left its cluster's record behind."""
        # With no id, its kernel went during the submission, which the scheduler may yet accept.
        if not (job := self.job) or not (status := job.status()).finished or not job.job_id:
            return False
        _ended.add(self.name)
        if status.job_id or job.host == socket.gethostname():  # else it may be another machine's
            self.folder.retire()
        return True

    @contextlib.contextmanager
    def _head(self) -> Iterator[Head]:
        job = self.job
        with allocating.gateway_of(job, _LOOK_SECONDS) if job else contextlib.nullcontext(Head()) as head:
            yield head

    def state(self) -> str:
        """Ask the ranks, without taking them over."""
        ranks = Ranks(shared_owner(), EventLog())
        try:
            if self.is_queued and (job := self.job):
                status = job.status()
                return f"{job} {_STANDINGS.get(status.running, status)}"
            with self._head() as head:
                greetings = attaching.connect(ranks, self.folder, head, seconds=_LOOK_SECONDS)[1]
                dead = sorted(ranks.state.dead)
                ranks.owner.call(ranks.disconnect)
        except EzpzError:
            return "state unknown"
        if dead:
            return f"{name_ranks(dead)} dead"
        if any(each["busy"] for each in greetings.values()):
            return "running a cell"
        return "idle" if len(greetings) == self.size else "not all answering"

    def describe(self) -> str:
        whose = "this notebook" if self.is_ours else self.notebook or f"a kernel in {self.record['cwd']}"
        left = format_time_left(self.seconds_left)
        ranks = "no ranks yet" if self.is_queued else f"{self.size} rank{'s' * (self.size > 1)}"
        ranks += f" in {job}" if not self.is_queued and (job := self.job) else ""
        return f"{self.name} of {whose} ({ranks}, {self.state()}, kept for another {left})"

    def invitation(self, among: Sequence[KeptCluster]) -> str:
        name = "" if [self] == [each for each in among if each.is_ours] else f" {self.name}"
        return f"The kept cluster {self.describe()} is waiting: %ezpz_cluster attach{name} takes it over."


def _is_unowned(folder: ClusterDir, supervisor: list[float]) -> bool:
    return bool(find_process(supervisor)) and not folder.holder("owner")


def recorded() -> list[KeptCluster]:
    """Return every cluster that has a record, waiting or not; oldest first."""
    folders = [*all_folders(), *job_folders()]
    return [KeptCluster(folder, record) for folder in folders if (record := folder.read_record())]


def waiting() -> list[KeptCluster]:
    """Return those of this host, or of a job that a cell submitted, that no kernel owns; oldest first."""
    return [each for each in recorded() if each.is_waiting()]


def all_ours() -> list[KeptCluster]:
    """Like `waiting`, for this notebook. Every start looks, so no other notebook's job is asked."""
    return [each for each in recorded() if each.is_ours and each.is_waiting()]


def ours() -> KeptCluster | None:
    return next(reversed(all_ours()), None)


def mention() -> str:
    """Say which are waiting, and how to get them; nothing if none is."""
    found = waiting()
    return "\n".join(each.invitation(found) for each in found)


def fate_of(outcome: object) -> str:
    """What has become of a cell that an earlier kernel began."""
    if isinstance(outcome, Exception):
        return "was stopped" if isinstance(outcome, CellInterrupted) else "has failed"
    return "has ended" if outcome else "goes on in the background"


def choose(name: str | None) -> KeptCluster:
    if not (kept := waiting()):
        raise UsageError(
            "No kept cluster is waiting on this host: start one with %ezpz_cluster start --keep MINUTES."
        )
    chosen = [each for each in kept if each.name == name] if name else _meant(kept)
    if len(chosen) != 1:
        choices = "".join(f"\n  {each.describe()}" for each in kept)
        raise UsageError(f"Say which cluster, with %ezpz_cluster attach NAME:{choices}")
    return chosen[0]


def _meant(kept: list[KeptCluster]) -> list[KeptCluster]:
    if own := [each for each in kept if each.is_ours]:
        return own
    # Where a notebook has no name, as under plain Python, its folder stands for it.
    here = this_notebook()
    nameless = [each for each in kept if not (each.notebook and here["path"])]
    near = [each for each in nameless if each.record["cwd"] == working_dir()]
    return near or ([] if here["kernel"] else nameless)
