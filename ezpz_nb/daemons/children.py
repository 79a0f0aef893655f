"""The head's child processes: a launch's launcher and controller, and at times a caretaker."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

import psutil

from ezpz_nb.daemons import programs
from ezpz_nb.daemons.cluster_dir import LOG_BYTES, ClusterDir
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.system.files import reserve
from ezpz_nb.system.lifetime import WARNINGS, die_with_parent, reap_children
from ezpz_nb.system.processes import end_processes, is_running
from ezpz_nb.system.state_dir import writing_in

_LAUNCHER_GRACE_SECONDS = 4.0
_CARETAKER_RETRY_SECONDS = 60.0
# A scheduler signals every process of a job, and the last save needs these processes after that.
_IGNORED_BY_HELPERS = (signal.SIGTERM, *WARNINGS)


class Orders(NamedTuple):
    """What to run. The environments may hold secrets, so this travels over the socket and is never stored."""

    launchers: Sequence[tuple[Sequence[str], Mapping[str, str]]]  # each command line, with its environment
    controller: Sequence[str]
    caretaker: Sequence[str]
    keep_seconds: float
    saves_last: bool = False


class Children:
    def __init__(self, folder: ClusterDir, orders: Orders) -> None:
        self.folder = folder
        self.orders = orders
        with writing_in(folder.path):
            self.log = folder.log.open("ab")
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}  # role and process, by pid

    def start(self) -> None:
        reserve(self.log.fileno(), LOG_BYTES)  # a launcher that cannot report one rank's death ends them all
        try:
            for argv, env in self.orders.launchers:
                launcher = _spawn(argv, env, self.log, ignored=WARNINGS)
                self._running[launcher.pid] = ("launcher", launcher)
            controller = _spawn(self.orders.controller, programs.environment(), self.log, _IGNORED_BY_HELPERS)
            self._running[controller.pid] = ("controller", controller)
        except OSError as error:
            raise StartError(f"The ranks did not start: a program could not be run ({error}).") from None

    def note_exits(self, exit_codes: Mapping[int, int]) -> None:
        for pid in exit_codes.keys() & self._running.keys():  # the others are orphans that the head adopted
            role, process = self._running.pop(pid)
            process.returncode = exit_codes[pid]
            self.report("exited", pid, role=role, code=process.returncode)

    def report(self, kind: str, pid: int, **fields: object) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the job
            write_report(self.log.fileno(), kind, pid, "", **fields)

    def flush_log(self) -> None:
        """NFS shows another host what was written to the log only once that has been flushed."""
        with contextlib.suppress(OSError):
            os.fsync(self.log.fileno())

    def begin_grace_period(self) -> float:
        """Return for how many seconds the launch goes on, now that its kernel has gone."""
        seconds = self.orders.keep_seconds
        if not seconds or not self.folder.has_record():  # without a record, no kernel could attach
            return 0
        self.folder.note_lease_end(time.time() + seconds)
        return seconds

    def end(self, spared: Collection[psutil.Process]) -> None:
        """End every descendant of the head, except for the `spared` children and their descendants."""

        def find_children() -> list[psutil.Process]:
            return [child for child in psutil.Process().children() if child not in spared]

        self.folder.drop_record()
        # The launcher gets SIGTERM and some time first, so that it can end its ranks on other hosts.
        children = find_children()
        pids = {pid for pid, (role, _) in self._running.items() if role == "launcher"}
        end_processes(
            [child for child in children if child.pid in pids], children, _LAUNCHER_GRACE_SECONDS, spared
        )
        end_processes(find_children(), grace=0)  # the orphans that the head has adopted meanwhile
        for _, process in self._running.values():
            process.poll()
        reap_children()
        self.log.close()
        self.folder.retire()


class Caretaker:
    """The process that stands in for an absent kernel. It outlives a launch that it replaces itself."""

    def __init__(self) -> None:
        self._started: subprocess.Popen[bytes] | None = None
        self._process: psutil.Process | None = None
        self._next_start_at = 0.0

    @property
    def process(self) -> psutil.Process | None:
        return self._process if is_running(self._process) else None

    @property
    def has_failed(self) -> bool:
        return time.monotonic() < self._next_start_at

    def provide(self, children: Children) -> None:
        if self._started or self.has_failed:
            return
        try:
            children.folder.unmark_wanted()
            argv = children.orders.caretaker
            self._started = _spawn(argv, programs.environment(), children.log, _IGNORED_BY_HELPERS)
            self._process = psutil.Process(self._started.pid)
        except OSError:  # too many processes, say, which must not cost the ranks
            self._next_start_at = time.monotonic() + _CARETAKER_RETRY_SECONDS

    def note_exits(self, exit_codes: Mapping[int, int]) -> None:
        if self._started and (self._started.pid in exit_codes or not psutil.pid_exists(self._started.pid)):
            self._started.returncode = exit_codes.get(self._started.pid, 0)
            if self._started.returncode:
                self._next_start_at = time.monotonic() + _CARETAKER_RETRY_SECONDS
            self._started = self._process = None


def _spawn(
    argv: Sequence[str], env: Mapping[str, str], log: BinaryIO, ignored: Sequence[signal.Signals]
) -> subprocess.Popen[bytes]:
    prepare = partial(_prepare_child, ignored)
    return subprocess.Popen(
        argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=prepare
    )


def _prepare_child(ignored: Sequence[signal.Signals]) -> None:
    die_with_parent()
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
