"""The kernel's side of the head process, which is the parent of the launcher and the controller."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ezpz_nb.daemons import programs
from ezpz_nb.daemons.cluster_dir import ClusterDir, find_process
from ezpz_nb.daemons.planning import plan_ranks
from ezpz_nb.daemons.wire import CALL_SECONDS, LOOPBACK, Client, ContactLost
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.hosts.network import is_loopback, resolve
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.processes import end_process_tree, is_running

_POLL_SECONDS = 0.002
_GRACE_SECONDS = 8.0  # longer than the head itself allows the launcher
_SPARE_SECONDS = 1.0
_OUT_OF_REACH = "its job stopped answering. After a start with --keep, %ezpz_cluster attach may find it alive"


class Head:
    """A head process on this host. `start` or `find` ties it to a launch, with which it ends."""

    job: BatchJob | None = None  # the job that runs the head, if a kernel submitted one
    address: str | None = None  # where the kernel reaches that job
    began: float | None = None  # when that job began to run

    def __init__(self) -> None:
        self.call_seconds = CALL_SECONDS
        self._process: psutil.Process | None = None
        self._folder: ClusterDir | None = None  # in which the head publishes its address
        self._client: Client | None = None

    def start(self, folder: ClusterDir) -> None:
        """Return without waiting, so that the process imports its modules while the launch is planned."""
        folder.take_role("kernel")
        self._folder = folder
        self._process = programs.start_detached(programs.command("daemons.head", folder.path), folder.log)

    def find(self, folder: ClusterDir, record: Mapping[str, Any]) -> None:
        """Use the head of a running launch. A caretaker finds a job's head in this way too."""
        self._folder = ClusterDir(Path(record["job"])) if record["job"] else folder
        self._process = find_process(record["supervisor"])

    def plan(self, options: LaunchOptions, folder: Path) -> LaunchPlan:
        return plan_ranks(options, folder)

    def call(self, request: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Call the method of that name in `daemons.head.HeadProcess`."""
        if not self._client:
            self._client = self._connect()
        return self._client.call(request, *arguments, seconds=seconds or self.call_seconds)

    def is_lost(self) -> bool:
        return self._client is not None and self._client.is_lost()

    def check(self) -> str:
        """Return why the launch has no head any more, or an empty string if it has one."""
        return "" if is_running(self._process) else "the cluster's head process ended"

    def end_launch(self, spared: Sequence[psutil.Process] = ()) -> None:
        """Signal the process, since that also ends one that does not answer."""
        if self._process and is_running(self._process):
            with contextlib.suppress(EzpzError):  # it then ends these too, and the next start takes longer
                for process in spared:
                    self.call("spare", process.pid, seconds=_SPARE_SECONDS)
            end_process_tree(self._process.pid, _GRACE_SECONDS, spared)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _connect(self) -> Client:
        assert self._folder
        while is_running(self._process):
            if found := self._folder.read_head_address():
                # Heartbeats would drop the connection while the kernel is suspended.
                return Client(LOOPBACK, found["port"], found["key"], heartbeats=False)
            if not self._folder.holder("kernel"):  # the head is ending, and has removed its address
                break
            time.sleep(_POLL_SECONDS)
        raise ContactLost(f"The cluster's head process has ended: see {self._folder.log}.")


class CaretakersHead(Head):
    """The head of a launch beside a kernel that has gone. The caretaker has it serve later launches too."""

    def start(self, folder: ClusterDir) -> None:
        """Do nothing, since the process is running."""

    def end_launch(self, spared: Sequence[psutil.Process] = ()) -> None:
        for process in spared:
            self.call("spare", process.pid)
        self.call("end_launch")

    def close(self) -> None:
        """Stay connected for the next launch."""


class JobHead(Head):
    """The head process that is the program of a submitted job. It serves one launch after another."""

    job: BatchJob
    address: str

    def __init__(self, job: BatchJob, address: str, client: Client, environ: Mapping[str, str]) -> None:
        super().__init__()
        self.job = job
        self.address = address
        self._client = client
        self.known_environ = environ

    @classmethod
    def reach(cls, job: BatchJob, seconds: float, environ: Mapping[str, str] = os.environ) -> JobHead:
        """Give each address `seconds` to answer. `environ` is our environment as the job already has it."""
        found = ClusterDir(job.folder).read_head_address() or {"addresses": []}
        addresses = [address for address in dict.fromkeys(map(resolve, found["addresses"])) if address]
        for address in sorted(addresses, key=is_loopback):
            client = Client(address, found["port"], found["key"], heartbeats=True)
            try:
                client.call("ping", seconds=seconds)
            except ContactLost:
                client.close()
                continue
            except BaseException:
                client.close()
                raise
            head = cls(job, address, client, environ)
            head.began = found["began"]
            return head
        where = f" ({', '.join(found['addresses'])})" if addresses else ""
        raise ContactLost(f"The first node of {job}{where} does not answer {socket.gethostname()}.")

    def start(self, folder: ClusterDir) -> None:
        """Do nothing, since the scheduler has started the process."""

    def find(self, folder: ClusterDir, record: Mapping[str, Any]) -> None:
        """Do nothing, since `reach` has found the process."""

    def plan(self, options: LaunchOptions, folder: Path) -> LaunchPlan:
        """Plan on the job's first node, which alone knows the job's hosts and devices."""
        names = {*os.environ, *self.known_environ}
        changed = [name for name in names if os.environ.get(name) != self.known_environ.get(name)]
        changes = {name: os.environ.get(name) for name in changed}
        return self.call("plan", options, folder, self.address, working_dir(), changes)

    def check(self) -> str:
        try:
            self.call("flush_log")  # so that this host sees the reports of deaths
        except ContactLost:
            if self.is_lost():
                return _OUT_OF_REACH
        return ""

    def end_launch(self, spared: Sequence[psutil.Process] = ()) -> None:
        with contextlib.suppress(ContactLost):  # the head ends the launch itself when its lease expires
            self.call("end_launch")
