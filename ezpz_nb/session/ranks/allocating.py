"""A job that a kernel outside it has submitted for its ranks: the wait in the queue, and the way in."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import subprocess
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.hosts.allocation import JobStatus
from ezpz_nb.job.hosts.network import is_loopback, resolve
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.session.ranks import programs
from ezpz_nb.session.ranks.cluster_dir import ClusterDir
from ezpz_nb.session.ranks.head import ContactLost, Door, RemoteHead
from ezpz_nb.session.ranks.launch_log import LaunchLog
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.system.files import create_private, read_if_present, working_dir

GATEWAY = "gateway.json"
IDLE_MINUTES = 10  # without ranks, as after a failed start
_POLL_SECONDS = 0.1
_SLOWEST_ASKING_SECONDS = 20.0  # sites object to more questions than that for hours
_KNOCK_SECONDS = 5.0
_REACH_SECONDS = 30.0
_DEPUTY_SECONDS = 120.0
_Notebook = Mapping[str, Any]


def prepare(settings: Settings, title: str = "") -> BatchJob:
    assert settings.job
    launch = settings.launch
    if launch.hosts or launch.hostfile:
        raise UsageError("The scheduler chooses a new job's hosts: drop --hosts and --hostfile, or --time.")
    if launch.n and launch.ppn and launch.n > launch.ppn * settings.job.nodes:
        raise UsageError(f"-n {launch.n} at --ppn {launch.ppn} needs more than --nodes {settings.job.nodes}.")
    prefix = [f"{name}={value}" for name, value in programs.variables().items()]
    return BatchJob.prepare(
        settings.job,
        lambda folder: [*(["env", *prefix] if prefix else []), *programs.command("session.gateway", folder)],
        title=title,
        ranks_per_node=launch.ppn or (launch.n and math.ceil(launch.n / settings.job.nodes)),
        details={"kind": "cluster"},
    )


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


@contextlib.contextmanager
def gateway_of(job: BatchJob, seconds: float) -> Iterator[RemoteHead]:
    """For questions that leave the job as it is. Each address gets so long to answer."""
    info = _read_gateway(job) or {"addresses": []}
    found = [address for address in dict.fromkeys(map(resolve, info["addresses"])) if address]
    for address in sorted(found, key=is_loopback):
        with contextlib.closing(RemoteHead(address, Door(**info["door"]), job, seconds)) as head:
            try:
                head.call(os.getpid)
            except ContactLost:
                continue
            yield head
            return
    where = f" ({', '.join(info['addresses'])})" if found else ""
    raise ContactLost(f"The first node of {job}{where} does not answer {socket.gethostname()}.")


def _read_gateway(job: BatchJob) -> dict[str, Any] | None:
    with contextlib.suppress(OSError):
        os.listdir(job.folder)  # NFS otherwise remembers that the file was missing
        return read_if_present(job.folder / GATEWAY)
    return None


class HeldJob:
    """Other threads may read `news`."""

    def __init__(self, job: BatchJob, settings: Settings, environ: Mapping[str, str]) -> None:
        self.job, self.request = job, settings.job
        self.head: RemoteHead | None = None  # once the job has been reached
        self.news = f"Submitting a job of {job.request}."  # how the wait stands
        self._folder = ClusterDir(job.folder)
        self._environ = dict(environ)  # as the job knows it
        self._claim = ""
        self._earlier_claim = ""  # of the kernel that left it in the queue, until we have taken it over

    @classmethod
    def new(cls, settings: Settings, notebook: _Notebook) -> HeldJob:
        title = os.path.basename(notebook["path"] or "") or "a kernel"
        return cls(prepare(settings, title), settings, os.environ)

    @classmethod
    def of_earlier_kernel(cls, record: Mapping[str, Any]) -> HeldJob:
        # All that this kernel has set is news to the job.
        settings = Settings.from_json(record["settings"])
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
            pass  # a full disk must not keep a job from being cancelled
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
        """Say who waits for the job, and have it cancelled if this kernel goes first."""
        is_guarded, claim = bool(self._claim), self._claim or uuid.uuid4().hex
        record = {"host": socket.gethostname(), "cwd": working_dir(), "notebook": notebook, "members": []}
        self._folder.write_record(
            {**record, "settings": asdict(settings), "job": str(self.job.folder), "claim": claim}
        )
        if is_guarded:
            return
        self._claim = claim
        self._folder.take_role("owner")
        self._folder.note_lease_end(None)
        with (self.job.folder / "guard.log").open("ab") as log:
            _, pipe = programs.start_detached(
                programs.command("session.job_guard", self.job.folder, claim), log
            )
        pipe.close()

    def wait(self, show: Callable[[str], None]) -> None:
        """Return once the job runs and has been reached. `show` is called often, and may raise."""
        began = ask_at = time.monotonic()
        while not _read_gateway(self.job):
            if (now := time.monotonic()) >= ask_at:
                if (status := self.job.status()).finished:
                    raise StartError(self._explain_early_end(status))
                self.news = describe_wait(self.job, status)
                ask_at = time.monotonic() + min(1 + (now - began) / 10, _SLOWEST_ASKING_SECONDS)
            show(self.news)
            time.sleep(_POLL_SECONDS)
        self.news, deadline = f"{self.job} is starting.", time.monotonic() + _REACH_SECONDS
        while not self.head:
            show(self.news)
            try:
                self.reach()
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

    def reach(self) -> RemoteHead:
        with gateway_of(self.job, _KNOCK_SECONDS) as gateway:
            gateway.seconds = _DEPUTY_SECONDS
            door = gateway.call(_start_deputy, self.job.folder, gateway.address)
        self.head = RemoteHead(gateway.address, door, self.job)
        self.head.began = (_read_gateway(self.job) or {}).get("began")
        return self.head

    def follow_kernel(self) -> RemoteHead:
        """Give the deputy the kernel's folder, and the variables that it has changed."""
        assert self.head
        now = dict(os.environ)
        changes = {name: now.get(name) for name, _ in now.items() ^ self._environ.items()}
        self.head.call(_settle, working_dir(), changes)
        self._environ = now
        return self.head

    def is_lost(self) -> bool:
        return bool(self.head and self.head.is_lost())

    def leave(self) -> None:
        if self.head:
            self.head.close()

    def release(self) -> str:
        """Give the job back, and say so unless it was over."""
        try:
            self.take_over()
        except UsageError as taken:
            return str(taken)
        try:
            try:
                was_over = (self.is_lost() or not self.head) and self.job.status().finished
            finally:  # a second Stop may come while the scheduler is asked
                self.job.cancel(given_back=bool(self.head) and not self.is_lost())
        except UsageError as error:
            return f"{error} Without that, it ends by itself once it runs."
        finally:
            self._folder.retire()
            self.leave()
        return "" if was_over else f"{self.job} was {'given back' if self.head else 'cancelled'}."

    def _explain_early_end(self, status: JobStatus) -> str:
        if self.job.withdrawn or status.state == "CANCELLED":
            return f"{self.job} was cancelled before the ranks could start."
        logs = [LaunchLog(self.job.folder / name) for name in (self.job.log.name, "scheduler.log")]
        text = "\n".join(filter(None, (log.text(last=15) for log in logs)))
        lines = [f"{self.job} {status}, before the ranks could start."]
        lines += [f"The end of its output, in {self.job.folder}:", textwrap.indent(text, "  ")] * bool(text)
        lines += ["Every node must see this Python environment, the working folder and the state folder."]
        return "\n".join(lines)


def _start_deputy(folder: Path, address: str) -> Door:
    command = programs.command("session.gateway", folder, address)
    deputy = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd=folder)
    deputy.returncode = 0  # the gateway collects it
    assert deputy.stdout
    with deputy.stdout as pipe:
        if line := pipe.readline():
            return Door(**json.loads(line))
    raise StartError(f"The job could not let the kernel in: see {folder / 'job.log'}.")


def _settle(cwd: str, changes: Mapping[str, str | None]) -> None:
    try:
        os.chdir(cwd)
    except OSError as error:
        raise UsageError(
            f"{socket.gethostname()} cannot enter {cwd} ({error.strerror}): %cd to a shared folder."
        ) from None
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
