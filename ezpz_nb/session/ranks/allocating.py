"""Submits a job for the ranks, waits for it in the queue, connects to it, and gives it back."""

from __future__ import annotations

import math
import os
import socket
import textwrap
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from ezpz_nb.daemons import programs
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.daemons.wire import ContactLost
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.hosts.allocation import JobStatus
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.session.ranks.head import JobHead
from ezpz_nb.session.ranks.launch_log import LaunchLog
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.system.files import create_private, working_dir

_POLL_SECONDS = 0.1
_LONGEST_QUERY_INTERVAL = 20.0  # seconds; sites object to more frequent queries that go on for hours
_CONNECT_SECONDS = 5.0  # for each address of the job's first node
_REACH_SECONDS = 30.0  # for all attempts together
_Notebook = Mapping[str, Any]


def prepare(settings: Settings, title: str = "") -> BatchJob:
    assert settings.job
    launch = settings.launch
    nodes = launch.nodes_for_ranks(settings.job.nodes)
    if launch.hosts or launch.hostfile:
        raise UsageError("The scheduler chooses a new job's hosts: drop --hosts and --hostfile, or --time.")
    if launch.n and launch.ppn and launch.n > launch.ppn * nodes:
        raise UsageError(f"-n {launch.n} at --ppn {launch.ppn} needs more than --nodes {settings.job.nodes}.")
    ranks_per_node = launch.ppn
    if launch.n and not launch.ppn:
        ranks_per_node = math.ceil(launch.n / nodes)
    return BatchJob.prepare(
        settings.job,
        _head_command,
        title=title,
        ranks_per_node=ranks_per_node,
        launch=launch,
        details={"kind": "cluster"},
    )


def _head_command(folder: Path) -> list[str]:
    command = programs.command("daemons.head", folder, "--job")
    assignments = [f"{name}={value}" for name, value in programs.variables().items()]
    return ["env", *assignments, *command] if assignments else command


def describe_wait(job: BatchJob, status: JobStatus) -> str:
    if status.running:
        return f"{job} is starting."
    if not status.waiting:
        return f"{job} was submitted, and the scheduler does not say how it stands."
    reason = f" ({status.reason})" if status.reason else ""
    start = f"Estimated start: {status.start_time}." if status.start_time else "No estimate of its start yet."
    if status.exceeds_limits:
        start = "It may never start: ask for less, or for another queue or account."
    return f"{job} is {status.waiting}{reason}. {start}"


class HeldJob:
    """A job that this kernel has submitted or taken over. Other threads may read `news`."""

    def __init__(self, job: BatchJob, settings: Settings, environ: Mapping[str, str]) -> None:
        self.job = job
        self.request = settings.job
        self.head: JobHead | None = None  # set once the job has been reached
        self.news = f"Submitting a job of {job.request}."  # the latest state of the wait
        self._folder = ClusterDir(job.folder)
        self._environ = dict(environ)  # the kernel's variables as the job already has them
        self._claim = ""  # a token in the job's record, which says that this kernel waits for it
        self._earlier_claim = ""  # that of the kernel that left it in the queue, until we have taken it over

    @classmethod
    def new(cls, settings: Settings, notebook: _Notebook) -> HeldJob:
        title = os.path.basename(notebook["path"] or "") or "a kernel"
        return cls(prepare(settings, title), settings, os.environ)

    @classmethod
    def of_earlier_kernel(cls, record: Mapping[str, Any]) -> HeldJob:
        settings = Settings.from_json(record["settings"])
        # The job has none of the variables that this kernel has set since it started.
        held = cls(BatchJob.open(Path(record["job"])), settings, psutil.Process().environ())
        held._earlier_claim = record.get("claim", "")
        return held

    def take_over(self) -> None:
        """Only the first of the kernels that found it waiting may use or cancel it, whatever their hosts."""
        if not self._earlier_claim:
            return
        try:
            create_private(self.job.folder / f"taken-{self._earlier_claim}").close()
        except FileExistsError:
            raise UsageError(f"Another kernel has taken {self.job} meanwhile, so it is left alone.") from None
        except OSError:
            pass  # a full disk must not prevent a job's cancellation
        self._earlier_claim = ""

    def submit(self, settings: Settings, notebook: _Notebook) -> None:
        self.job.create_folder()
        try:
            self.claim(settings, notebook)
            self.job.submit()
        except BaseException:
            self._folder.drop_record()
            raise

    def claim(self, settings: Settings, notebook: _Notebook) -> None:
        """Record that this kernel waits for the job, and start the guard that cancels it if we go first."""
        has_guard = bool(self._claim)
        claim = self._claim or uuid.uuid4().hex
        self._folder.write_record(
            {
                "host": socket.gethostname(),
                "job": str(self.job.folder),
                "cwd": working_dir(),
                "notebook": notebook,
                "settings": asdict(settings),
                "members": [],
                "claim": claim,
            }
        )
        if has_guard:
            return
        self._claim = claim
        self._folder.take_role("submitter")
        self._folder.note_lease_end(None)
        guard = programs.command("daemons.queue_guard", self.job.folder, claim)
        programs.start_detached(guard, self.job.folder / "guard.log")

    def wait(self, show: Callable[[str], None]) -> None:
        """Return once the job runs and this kernel holds its lease. `show` is called often, and may raise."""
        self._wait_in_queue(show)
        self.news = f"{self.job} is starting."
        deadline = time.monotonic() + _REACH_SECONDS
        while not self.head:
            show(self.news)
            try:
                self.reach(take_lease=True)
            except ContactLost as error:
                if (status := self.job.status()).finished:
                    raise StartError(self._explain_early_end(status)) from None
                if time.monotonic() > deadline:
                    raise StartError(
                        f"{error} The kernel's host must be able to open connections to the job's nodes. "
                        "Where it may not, start Jupyter inside a job, or use `ezpz-nb submit`."
                    ) from None
                time.sleep(1)
        self._folder.drop_record()

    def reach(self, take_lease: bool = False) -> None:
        head = JobHead.reach(self.job, _CONNECT_SECONDS, self._environ)
        try:
            if take_lease:
                head.call("take_lease", os.getpid())
        except BaseException:
            head.close()
            raise
        self.head = head

    def is_lost(self) -> bool:
        return bool(self.head and self.head.is_lost())

    def leave(self) -> None:
        if self.head:
            self.head.close()

    def release(self) -> str:
        """Give the job back. Return a message that says so, unless the job had already ended."""
        try:
            self.take_over()
        except UsageError as taken:
            return str(taken)
        is_connected = self.head is not None and not self.is_lost()
        try:
            try:
                had_ended = not is_connected and self.job.status().finished
            finally:  # a second Stop may come while the scheduler is asked
                self.job.cancel(given_back=is_connected)
        except UsageError as error:
            return f"{error} Without that, it ends by itself once it runs."
        finally:
            self._folder.retire()
            self.leave()
        if had_ended:
            return ""
        return f"{self.job} was given back." if self.head else f"{self.job} was cancelled."

    def _wait_in_queue(self, show: Callable[[str], None]) -> None:
        began = time.monotonic()
        next_query_at = began
        while not self._folder.read_head_address():
            if time.monotonic() >= next_query_at:
                status = self.job.status()
                if status.finished:
                    raise StartError(self._explain_early_end(status))
                self.news = describe_wait(self.job, status)
                waited = time.monotonic() - began
                next_query_at = time.monotonic() + min(1 + waited / 10, _LONGEST_QUERY_INTERVAL)
            show(self.news)
            time.sleep(_POLL_SECONDS)

    def _explain_early_end(self, status: JobStatus) -> str:
        if self.job.withdrawn or status.state == "CANCELLED":
            return f"{self.job} was cancelled before the ranks could start."
        tails = [LaunchLog(path).text(last=15) for path in (self.job.log, self.job.folder / "scheduler.log")]
        output = "\n".join(tail for tail in tails if tail)
        lines = [f"{self.job} {status}, before the ranks could start."]
        if output:
            lines += [f"The end of its output, in {self.job.folder}:", textwrap.indent(output, "  ")]
        lines.append("Every node must see this Python environment, the working folder and the state folder.")
        return "\n".join(lines)
