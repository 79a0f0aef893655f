"""The real transport: the processes of one launch, under their supervisor and behind their controller."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from threading import Thread

from ezpz_nb import job
from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers import job_end_time, job_status
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.events import Died
from ezpz_nb.protocol.requests import Message
from ezpz_nb.session.ranks import supervising
from ezpz_nb.session.ranks.client import Deliver
from ezpz_nb.session.ranks.cluster_dir import ClusterDir
from ezpz_nb.session.ranks.connection import Connection
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.head import ContactLost, Head
from ezpz_nb.session.ranks.launch_log import LaunchLog, describe_exit
from ezpz_nb.session.ranks.state import Member
from ezpz_nb.system.files import CLIENT_CONNECTION, read_if_present

_TICKS_A_SUPERVISOR_CHECK = 2  # the check is most of what an idle kernel does
_OUT_OF_REACH = "its job stopped answering. After a start with --keep, %ezpz_cluster attach may find it alive"
_CANCELLED = JobStatus(running=False, cause="it was cancelled")


class Launch:
    def __init__(
        self,
        folder: ClusterDir,
        head: Head,
        address: str | None,
        options: LaunchOptions,
        events: EventLog,
    ) -> None:
        self.folder, self.directory, self.head, self.address = folder, folder.path, head, address
        self.supervisor: list[float] | None = None  # as `identify` gives it, on the head
        self.log = LaunchLog(folder.log)
        self.allocation: Allocation | None = None
        self._options, self._events = options, events
        self._connection: Connection | None = None
        self._watched: dict[tuple[str, int], int] = {}  # ranks, by host and pid
        self._ticks, self._check, self._unsupervised = 0, Thread(), ""
        self._job = (0, JobStatus())  # as it was when so many ranks were dead

    def listen(self, deliver: Deliver) -> None:
        self._deliver = deliver

    def connect(self) -> bool:
        """Say whether there is a connection. It takes a file that the controller writes once it is up."""
        path = self.directory / CLIENT_CONNECTION
        if not self._connection and (info := self.head.call(read_if_present, path)):
            self._connection = Connection(info, self._deliver, self._look_for_deaths, self._events)
        return bool(self._connection)

    def watch(self, members: Mapping[int, Member]) -> None:
        """From now on, the connection's thread reads the log."""
        self._watched = {(member.host, member.pid): rank for rank, member in members.items()}

    def send(self, ranks: Iterable[int], message: Message) -> None:
        if self._connection:
            self._connection.send(ranks, message)

    def job_end(self) -> float | None:
        if submitted := self.head.job:
            return submitted.status().end_time or (
                self.head.began and self.head.began + submitted.request.seconds
            )
        self.allocation = self.allocation or job.find_allocation(self._options)
        return job_end_time(self.allocation)

    def job_ending(self, deaths: int) -> str:
        submitted = self.head.job
        allocation = submitted.allocation if submitted else self.allocation
        if allocation and self._job[0] != deaths and not self._job[1].finished:
            is_cancelled = submitted and submitted.withdrawn
            self._job = (deaths, _CANCELLED if is_cancelled else job_status(allocation, os.environ))
        return f"{allocation} {self._job[1]}" if self._job[1].finished else ""

    def next_job(self) -> str:
        if self.head.job:
            return "%ezpz_cluster start gets a new job."
        return "Get a new job, and start the cluster from inside it."

    def lacks_supervisor(self) -> str:
        """Say why nothing looks after the processes any more, if so."""
        try:
            flushed = self.log.path if self.head.job else None
            return (
                ""
                if self.head.call(supervising.runs, self.supervisor, flushed)
                else "the cluster's supervisor ended"
            )
        except ContactLost:
            return _OUT_OF_REACH if self.head.is_lost() else ""

    def report(self) -> str:
        return f"{self.log.path}:\n{self.log.text(last=200) or '(nothing to report)'}"

    def end(self) -> None:
        self._watched = {}
        with contextlib.suppress(ContactLost):  # the job ends them
            self.head.call(supervising.end, self.folder, self.supervisor)
        self.folder.retire()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _look_for_deaths(self) -> None:
        if not self._watched:
            return
        for report in self.log.new_reports():
            if report["kind"] == "exited":
                self._lose_all(f"was lost when the {report['role']} {describe_exit(report['code'])}")
            elif (
                report["kind"] == "ended"
                and (rank := self._watched.get((report["host"], report["pid"]))) is not None
            ):
                self._deliver(rank, [Died(describe_exit(report["code"]), report["output"])])
        self._ticks += 1
        if self._unsupervised:
            self._lose_all(f"was lost when {self._unsupervised}")
        elif self._ticks % _TICKS_A_SUPERVISOR_CHECK == 0 and not self._check.is_alive():
            self._check = Thread(target=self._check_supervisor, name="ezpz_nb check", daemon=True)
            self._check.start()

    def _check_supervisor(self) -> None:
        """On a thread of its own, since a job's first node may be slow and the ranks' events cannot wait."""
        try:
            self._unsupervised = self.lacks_supervisor()
        except EzpzError as error:
            self._events.add("fault", f"ezpz_nb could not look for the supervisor: {error}")

    def _lose_all(self, cause: str) -> None:
        # What a rank wrote before an earlier death is no part of this one.
        watched, self._watched = self._watched, {}
        death = Died(cause, self.log.text(last=10, with_deaths=False))
        for rank in watched.values():
            self._deliver(rank, [death])
