"""The parent of a cluster's processes: `python -m ezpz_nb.daemons.head FOLDER [--job]`.

It runs beside the kernel, or as the program of a job that a cell submitted. It starts and ends launches when
the kernel asks. When its lease runs out, or a signal comes, it closes: it waits for the ranks' last save,
ends them, and exits, which also ends the job.

A start beside the kernel waits for this module's imports, so what only a job needs is imported late.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ezpz_nb.daemons import unfinished
from ezpz_nb.daemons.children import Caretaker, Children, Orders
from ezpz_nb.daemons.cluster_dir import IDLE_MINUTES, ClusterDir, identify, remove_old_logs
from ezpz_nb.daemons.wire import Server
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import CLIENT_CONNECTION, read_if_present
from ezpz_nb.system.lifetime import LAST_SAVE_SECONDS, WARNINGS, SignalWaiter, adopt_orphans, reap_children
from ezpz_nb.system.processes import end_descendants, is_running

if TYPE_CHECKING:
    from ezpz_nb.job.batch import BatchJob
    from ezpz_nb.job.launch.options import LaunchOptions
    from ezpz_nb.job.launch.plan import LaunchPlan

_POLL_SECONDS = 1.0
_CLOSING_POLL_SECONDS = 0.1
_FIRST_CALL_SECONDS = 55.0  # how long a job that has just begun waits for its kernel


class Lease:
    """One kernel at a time holds the lease. It expires a grace period after that kernel has gone."""

    def __init__(self, seconds: float) -> None:
        self._holder_is_present: Callable[[], bool] | None = None
        self._expires_at = time.monotonic() + seconds

    @property
    def is_held(self) -> bool:
        return self._holder_is_present is not None

    @property
    def has_expired(self) -> bool:
        return not self.is_held and time.monotonic() >= self._expires_at

    @property
    def seconds_left(self) -> float:
        return self._expires_at - time.monotonic()

    def grant(self, holder_is_present: Callable[[], bool]) -> None:
        self._holder_is_present = holder_is_present

    def holder_has_gone(self) -> bool:
        return self._holder_is_present is not None and not self._holder_is_present()

    def release(self, grace_seconds: float) -> None:
        self._holder_is_present = None
        self._expires_at = time.monotonic() + grace_seconds


class HeadProcess:
    """It has one thread and answers one request at a time, so kernels that attach together need no lock."""

    def __init__(self, folder: ClusterDir, job: BatchJob | None) -> None:
        self._folder = folder
        self._job = job
        time_limit_signals = job.scheduler.time_limit_signals if job else ()
        self._is_warned = False
        for number in WARNINGS:
            signal.signal(number, lambda *_: setattr(self, "_is_warned", True))
        self._signals = SignalWaiter(signal.SIGTERM, signal.SIGHUP, signal.SIGINT, *time_limit_signals)
        self._server = Server(for_other_hosts=job is not None)
        self._first_environ = dict(os.environ)
        self._children: Children | None = None  # of the current launch
        self._caretaker = Caretaker()
        self._closing: tuple[str, float] | None = None  # the reason, and since when
        self._note = unfinished.Note()
        self._latest_launch: tuple[ClusterDir, dict[str, Any]] | None = None  # with its record
        self._idle_since = time.monotonic()
        self._attaching: bytes | None = None  # the client whose turn it is to attach
        self._spared: list[psutil.Process] = []  # the children that outlive a launch
        if job:
            self._spared = psutil.Process().children()  # the site's set-up commands may have started some
            record = folder.read_record()
            keep_minutes = record["settings"]["keep"] if record else 0
            self._lease = Lease(max(_FIRST_CALL_SECONDS, 60 * keep_minutes))
        else:
            self._lease = Lease(0)
            self._lease.grant(partial(is_running, folder.holder("kernel")))

    def run(self) -> str:
        """Serve until there is a reason to end, and return that reason."""
        adopt_orphans()
        try:
            self._publish_address()
            return self._serve()
        finally:
            self._end_children(self._spared)
            if self._job or self._caretaker.process:
                end_descendants(os.getpid(), grace=0 if self._caretaker.process else 3)
            self._folder.retire()
            self._note.remove()

    # The requests that a kernel can send.

    def ping(self) -> None:
        """Answering shows that this process can be reached."""

    def plan(
        self, options: LaunchOptions, folder: Path, address: str, cwd: str, changes: Mapping[str, str | None]
    ) -> LaunchPlan:
        """Take on the kernel's directory and the variables that it has changed, and plan a launch here."""
        from ezpz_nb.daemons.planning import plan_ranks

        try:
            os.chdir(cwd)
        except OSError as error:
            raise UsageError(
                f"{socket.gethostname()} cannot enter {cwd} ({error.strerror}): %cd to a shared folder."
            ) from None
        wanted = {**self._first_environ, **changes}
        for name in {*os.environ, *wanted}:
            value = wanted.get(name)
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        return plan_ranks(options, folder, address)

    def start_launch(self, folder: ClusterDir, orders: Orders) -> tuple[str, list[float]]:
        """Return this host's name and this process's identity, for the cluster's record."""
        self.end_launch()
        self._children = Children(folder, orders)
        self._children.start()
        if not self._job and folder != self._folder:
            self._folder = folder
            self._publish_address()
        if caretaker := self._caretaker.process:  # it is replacing the ranks
            folder.take_role("caretaker", caretaker)
            folder.note_lease_end(time.time() + self._lease.seconds_left)
        threading.Thread(target=remove_old_logs, daemon=True).start()  # a shared disk can be slow
        return socket.gethostname(), identify(psutil.Process())

    def spare(self, pid: int) -> None:
        """Leave this descendant running when the launch ends. It is a fork server, which the kernel holds."""
        with contextlib.suppress(psutil.Error):
            self._spared.append(psutil.Process(pid))

    def end_launch(self) -> None:
        caretaker = self._caretaker.process
        if caretaker and self._children and not self._lease.is_held:
            self._note_unfinished("replacing its ranks")
        self._end_children([*self._spared, *filter(None, [caretaker])])

    def read_connection_file(self, folder: ClusterDir) -> dict[str, Any] | None:
        """The controller writes it on this host. Over NFS, the kernel's host would see it only later."""
        return read_if_present(folder.path / CLIENT_CONNECTION)

    def flush_log(self) -> None:
        if self._children:
            self._children.flush_log()

    def is_waiting(self, folder: ClusterDir) -> bool:
        """Return whether this launch is running with no kernel."""
        is_running = self._children is not None and self._children.folder == folder
        return is_running and not self._lease.is_held and not self._closing

    def ask_to_attach(self, folder: ClusterDir) -> str:
        """Return what the caller must still wait for, if anything. Its turn lasts until it disconnects."""
        if self._lease.is_held:
            raise UsageError(f"Another kernel has just taken {folder.path.name}: go on in that kernel.")
        if self._closing:
            raise UsageError(f"{folder.path.name} is ending: start a new cluster, and run %ezpz_resume.")
        if self._attaching != self._server.caller and self._is_kernel_attaching():
            return "another kernel, which is attaching too"
        self._attaching = self._server.caller
        # A new caretaker takes its role and then reads this mark, so one of the two sees the other.
        folder.mark_wanted()
        if caretaker := folder.holder("caretaker"):
            return f"the caretaker (process {caretaker.pid}) to finish a snapshot or a repair"
        return ""

    def take_lease(self, pid: int) -> None:
        if self._job:
            self._lease.grant(partial(self._server.is_connected, self._server.caller))
        else:
            # The process is the better sign: a kernel's forked children would hold its connection open.
            kernel = psutil.Process(pid)
            self._folder.take_role("kernel", kernel)
            self._lease.grant(partial(is_running, kernel))
        self._attaching = None
        self._idle_since = time.monotonic()
        if self._children:
            self._children.folder.note_lease_end(None)

    def _end_children(self, spared: list[psutil.Process]) -> None:
        if self._children:
            self._children.end(spared)
            self._children = None
            self._idle_since = time.monotonic()

    def _publish_address(self) -> None:
        addresses = []
        if self._job:
            from ezpz_nb.job.hosts.network import reachable_address

            _, towards_kernel = reachable_address(peers=[self._job.host], environ={})
            addresses = [towards_kernel, socket.gethostname()]
        self._folder.write_head_address(
            {"addresses": addresses, "port": self._server.port, "key": self._server.key, "began": time.time()}
        )

    def _serve(self) -> str:
        requests: list[Callable[..., Any]] = [
            self.ping,
            self.plan,
            self.start_launch,
            self.spare,
            self.end_launch,
            self.read_connection_file,
            self.flush_log,
            self.is_waiting,
            self.ask_to_attach,
            self.take_lease,
        ]
        handlers = {method.__name__: method for method in requests}
        while True:
            seconds = _CLOSING_POLL_SECONDS if self._closing else _POLL_SECONDS
            has_request = self._server.wait(self._signals.descriptor, seconds)
            self._signals.wait(0)
            if self._lease.holder_has_gone():
                self._lease.release(self._children.begin_grace_period() if self._children else 0)
            exit_codes = reap_children()
            self._caretaker.note_exits(exit_codes)
            reason = self._closing[0] if self._closing else self._reason_to_end()
            if reason and not self._awaits_last_save(reason):
                return reason
            if self._children:
                self._look_after(self._children, exit_codes)
            elif self._caretaker.process:
                self._note_unfinished("replacing its ranks")
            if has_request:
                self._server.answer(handlers)

    def _look_after(self, children: Children, exit_codes: Mapping[int, int]) -> None:
        children.note_exits(exit_codes)
        if self._is_warned:
            self._is_warned = False
            children.report("warned", os.getpid())
        if self._lease.is_held or (self._is_kernel_attaching() and not self._closing):
            return
        self._caretaker.provide(children)
        if self._closing:
            self._note_unfinished("taking its last save")
        elif children.folder.has_record():
            self._note.remove()
        else:
            self._note_unfinished("replacing its ranks")

    def _awaits_last_save(self, reason: str) -> bool:
        """Whoever takes that save, a kernel or a caretaker, drops the launch's record afterwards."""
        children = self._children
        if not children or not children.orders.saves_last or (self._job and self._job.withdrawn):
            return False
        if not children.folder.has_record():
            return False
        if not self._closing:
            self._closing = reason, time.time()
            children.report("closing", os.getpid(), cause=reason)
        deadline = max(self._closing[1] + LAST_SAVE_SECONDS, children.folder.progress().get("deadline", 0))
        has_saver = self._lease.is_held or not self._caretaker.has_failed
        return has_saver and time.time() < deadline

    def _note_unfinished(self, doing: str) -> None:
        if self._children and (record := self._children.folder.read_record()):
            self._latest_launch = self._children.folder, record
        if self._latest_launch:
            self._note.renew(doing, *self._latest_launch)

    def _reason_to_end(self) -> str:
        if self._signals.told_to_stop or (self._job and self._job.withdrawn):
            return "it was told to"
        if self._lease.has_expired:
            return "its kernel is gone"
        is_idle = self._lease.is_held and not self._children
        if is_idle and time.monotonic() - self._idle_since > 60 * IDLE_MINUTES:
            return f"it had no ranks for {IDLE_MINUTES} minutes"
        if self._latest_launch and not (self._lease.is_held or self._children or self._caretaker.process):
            return "its ranks could not be replaced"
        return ""

    def _is_kernel_attaching(self) -> bool:
        return self._attaching is not None and self._server.is_connected(self._attaching)


def main(path: Path, in_job: bool) -> None:
    if not in_job:
        HeadProcess(ClusterDir(path), job=None).run()
        return
    from ezpz_nb.job.batch import BatchJob

    reason = HeadProcess(ClusterDir(path), BatchJob.open(path)).run()
    print(f"The job ends, because {reason}.", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), in_job="--job" in sys.argv[2:])
