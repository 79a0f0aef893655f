"""The real transport: the processes of one launch, which the kernel reaches through head and controller."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from threading import Thread

from ezpz_nb import job
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers import job_end_time, job_status
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.events import Closing, Died, Warned
from ezpz_nb.protocol.requests import Exit, Message
from ezpz_nb.session.ranks import fork_servers
from ezpz_nb.session.ranks.client import Deliver
from ezpz_nb.session.ranks.connection import ControllerConnection
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.fork_servers import HeldServer
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.launch_log import LaunchLog, describe_exit
from ezpz_nb.session.ranks.state import Member
from ezpz_nb.system.processes import end_descendants, end_processes

_HEAD_CHECK_SECONDS = 0.8  # the check is most of what an idle kernel does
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
        self.folder = folder
        self.directory = folder.path
        self.head = head
        self.address = address
        self.log = LaunchLog(folder.log)
        self.allocation: Allocation | None = None
        self._options = options
        self._events = events
        self._connection: ControllerConnection | None = None
        self._watched: dict[tuple[str, int], int] = {}  # ranks, by host and pid
        self._held_server: HeldServer | None = None
        self._next_head_check_at = 0.0
        self._head_check = Thread()
        self._why_head_is_gone = ""
        self._job_status = JobStatus()
        self._deaths_at_job_status = 0

    def listen(self, deliver: Deliver) -> None:
        self._deliver = deliver

    def connect(self) -> bool:
        """Connect to the controller if it is up, and return whether there is a connection."""
        if not self._connection and (info := self.head.call("read_connection_file", self.folder)):
            self._connection = ControllerConnection(info, self._deliver, self._look_for_deaths, self._events)
        return self._connection is not None

    def watch(self, members: Mapping[int, Member]) -> None:
        """From now on, the connection's thread looks in the log for the deaths of these ranks."""
        self._watched = {(member.host, member.pid): rank for rank, member in members.items()}

    def send(self, ranks: Iterable[int], message: Message) -> None:
        if self._connection:
            self._connection.send(ranks, message)
            if message["operation"] == Exit.operation:  # the answers are deaths, which only the log shows
                self._connection.tick_quickly()

    def job_end(self) -> float | None:
        submitted = self.head.job
        if not submitted:
            self.allocation = self.allocation or job.find_allocation(self._options)
            return job_end_time(self.allocation)
        if end_time := submitted.status().end_time:
            return end_time
        return self.head.began + submitted.request.seconds if self.head.began else None

    def job_ending(self, deaths: int) -> str:
        submitted = self.head.job
        allocation = submitted.allocation if submitted else self.allocation
        # The scheduler is asked again only after more ranks have died.
        if allocation and deaths != self._deaths_at_job_status and not self._job_status.finished:
            if submitted and submitted.withdrawn:
                self._job_status = _CANCELLED
            else:
                self._job_status = job_status(allocation, os.environ)
            self._deaths_at_job_status = deaths
        return f"{allocation} {self._job_status}" if self._job_status.finished else ""

    def next_job(self) -> str:
        if self.head.job:
            return "%ezpz_cluster start gets a new job."
        return "Get a new job, and start the cluster from inside it."

    def report(self) -> str:
        return f"{self.log.path}:\n{self.log.text(last=200) or '(nothing to report)'}"

    def end(self) -> None:
        self._watched = {}
        self.folder.drop_record()
        if self._held_server and self._held_server.is_held:
            self.head.end_launch(spared=[self._held_server.process])
            end_descendants(self._held_server.process.pid)
        else:
            server = self._find_fork_server()
            self.head.end_launch()
            if server:  # one that an earlier launch has started is no descendant of this head
                end_processes([server.process])
                server.release()
        self.folder.retire()

    def hold_fork_server(self) -> HeldServer | None:
        self._held_server = self._find_fork_server()
        return self._held_server

    def _find_fork_server(self) -> HeldServer | None:
        return None if self.head.job else fork_servers.hold(self.folder)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        if not self.head.job:  # a job's head serves the next launch too
            self.head.close()

    def _look_for_deaths(self) -> None:
        if not self._watched:
            return
        for report in self.log.new_reports():
            if report["kind"] == "exited":
                self._lose_all(f"was lost when the {report['role']} {describe_exit(report['code'])}")
            elif report["kind"] == "closing":
                self._deliver(0, [Closing(report["cause"])])
            elif report["kind"] == "warned":
                self._deliver(0, [Warned()])
            elif report["kind"] == "ended":
                rank = self._watched.get((report["host"], report["pid"]))
                if rank is not None:
                    self._deliver(rank, [Died(describe_exit(report["code"]), report["output"])])
        if self._why_head_is_gone:
            self._lose_all(f"was lost when {self._why_head_is_gone}")
        elif time.monotonic() >= self._next_head_check_at and not self._head_check.is_alive():
            self._next_head_check_at = time.monotonic() + _HEAD_CHECK_SECONDS
            self._head_check = Thread(target=self._check_head, name="ezpz_nb check", daemon=True)
            self._head_check.start()

    def _check_head(self) -> None:
        """This has its own thread, since a job's first node may be slow and the ranks' events cannot wait."""
        try:
            self._why_head_is_gone = self.head.check()
        except EzpzError as error:
            self._events.add("fault", f"ezpz_nb could not check the head process: {error}")

    def _lose_all(self, cause: str) -> None:
        watched = self._watched
        self._watched = {}
        # The last output of a rank that died earlier does not explain this loss, so it is left out.
        death = Died(cause, self.log.text(last=10, with_deaths=False))
        for rank in watched.values():
            self._deliver(rank, [death])
