"""The head's child processes for one launch: the launcher, the controller and at times a caretaker."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import psutil

from ezpz_nb.daemons import programs
from ezpz_nb.daemons.cluster_dir import LOG_BYTES, ClusterDir
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.system.files import reserve
from ezpz_nb.system.lifetime import die_with_parent, reap_children
from ezpz_nb.system.processes import end_processes
from ezpz_nb.system.state_dir import writing_in

_LAUNCHER_GRACE_SECONDS = 4.0
_CARETAKER_RETRY_SECONDS = 60.0


class Orders(NamedTuple):
    """What to run. The environments may hold secrets, so this travels over the socket and is never stored."""

    launchers: Sequence[tuple[Sequence[str], Mapping[str, str]]]  # each command line, with its environment
    controller: Sequence[str]
    caretaker: Sequence[str]
    keep_seconds: float


class Children:
    def __init__(self, folder: ClusterDir, orders: Orders) -> None:
        self.folder = folder
        self._orders = orders
        with writing_in(folder.path):
            self._log = folder.log.open("ab")
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}  # role and process, by pid
        self._next_caretaker_at = 0.0

    def start(self) -> None:
        reserve(self._log.fileno(), LOG_BYTES)  # a launcher that cannot report one rank's death ends them all
        try:
            for argv, env in self._orders.launchers:
                self._spawn("launcher", argv, env)
            self._spawn("controller", self._orders.controller, programs.environment())
        except OSError as error:
            raise StartError(f"The ranks did not start: a program could not be run ({error}).") from None

    def note_exits(self, exit_codes: Mapping[int, int]) -> None:
        for pid, code in exit_codes.items():
            if pid not in self._running:  # an orphan that the head adopted
                continue
            role, process = self._running.pop(pid)
            process.returncode = code
            if role != "caretaker":
                with contextlib.suppress(OSError):  # a full disk must not end the job
                    write_report(self._log.fileno(), "exited", pid, role=role, code=code)
            elif code != 0:
                self._next_caretaker_at = time.monotonic() + _CARETAKER_RETRY_SECONDS

    def flush_log(self) -> None:
        """NFS shows another host what was written to the log only once that has been flushed."""
        with contextlib.suppress(OSError):
            os.fsync(self._log.fileno())

    def begin_grace_period(self) -> float:
        """Return for how many seconds the launch goes on, now that its kernel has gone."""
        seconds = self._orders.keep_seconds
        if not seconds or not os.path.exists(self.folder.record):  # without a record, no kernel could attach
            return 0
        self.folder.note_lease_end(time.time() + seconds)
        return seconds

    def provide_caretaker(self) -> None:
        has_caretaker = any(role == "caretaker" for role, _ in self._running.values())
        if has_caretaker or time.monotonic() < self._next_caretaker_at:
            return
        try:
            self.folder.unmark_wanted()
            self._spawn("caretaker", self._orders.caretaker, programs.environment())
        except OSError:  # too many processes, say, which must not cost the ranks
            self._next_caretaker_at = time.monotonic() + _CARETAKER_RETRY_SECONDS

    def end(self, spared: Collection[psutil.Process]) -> None:
        """End every descendant of the head, except for the `spared` children and their descendants."""

        def find_children() -> list[psutil.Process]:
            return [child for child in psutil.Process().children() if child not in spared]

        # The launcher gets SIGTERM and some time first, so that it can end its ranks on other hosts.
        children = find_children()
        pids = {pid for pid, (role, _) in self._running.items() if role != "caretaker"}
        end_processes(
            [child for child in children if child.pid in pids], children, _LAUNCHER_GRACE_SECONDS, spared
        )
        end_processes(find_children(), grace=0)  # the orphans that the head has adopted meanwhile
        for _, process in self._running.values():
            process.poll()
        reap_children()
        self._log.close()
        self.folder.retire()

    def _spawn(self, role: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            preexec_fn=die_with_parent,
        )
        self._running[process.pid] = (role, process)
