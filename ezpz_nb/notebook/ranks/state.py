"""The ranks of one launch, as the kernel knows them: who they are, how they fare, and how to reach them."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import psutil

from ezpz_nb.job.hosts.allocation import Allocation, JobStatus
from ezpz_nb.job.schedulers import job_status
from ezpz_nb.notebook.ranks.cluster_dir import ClusterFolder
from ezpz_nb.notebook.ranks.connection import Link
from ezpz_nb.notebook.ranks.launch_log import LaunchLog, describe_exit
from ezpz_nb.protocol.events import Died, Event, Finished, Vitals
from ezpz_nb.system.processes import end_process_tree

# Longer than the supervisor itself allows the launcher.
_SUPERVISOR_GRACE_SECONDS = 8.0
_TICKS_A_SUPERVISOR_CHECK = 2  # the check is most of what an idle kernel does


@dataclass
class Member:
    host: str
    pid: int
    device: str
    memory: int = 0
    device_memory: int = 0
    stalled: bool = False


@dataclass
class Damage:
    """What a cell left to be repaired."""

    closed: set[str]
    everything_closed: bool = False
    active: bool = False  # whether models may have changed


class World:
    def __init__(
        self, folder: ClusterFolder, supervisor: psutil.Process, size: int, address: str | None
    ) -> None:
        self.folder = folder
        self.size = size
        self.address = address  # where ranks reach the kernel's host; None if they are all on it
        self.log = LaunchLog(folder.log)
        self.backend = ""
        self.recovers = True
        self.allocation: Allocation | None = None
        self.members: dict[int, Member] = {}
        self.dead: dict[int, Died] = {}
        self.stuck: dict[int, int] = {}  # rank: the cell that it has not left
        self.damage: Damage | None = None
        self.lost_collectives: str | None = None  # why, after a repair has failed
        self.last_cell = 0
        self.listener: Callable[[int, Event], None] | None = None
        self.link: Link
        self._supervisor = supervisor
        self._connected = self._watching = False
        self._ticks = 0
        self._job = (0, JobStatus())  # as it was when so many ranks were dead
        self._lock = threading.Lock()

    @property
    def alive(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.dead]

    @property
    def free(self) -> list[int]:
        return [rank for rank in self.alive if rank not in self.stuck]

    @property
    def patience(self) -> float:
        """Seconds to allow for a step that all ranks take together."""
        return 60.0 + self.size / 4

    def state_of(self, rank: int, running: Container[int]) -> str:
        if rank in self.dead or rank in self.stuck:
            return "dead" if rank in self.dead else "stuck"
        return "idle" if rank not in running else "waiting" if self.members[rank].stalled else "busy"

    def job_ending(self) -> str:
        """Say that the job is over, if that is why ranks are dead. Each new death asks the scheduler."""
        if self.allocation and self._job[0] != len(self.dead) and not self._job[1].finished:
            self._job = (len(self.dead), job_status(self.allocation, os.environ))
        return f"{self.allocation} {self._job[1]}" if self._job[1].finished else ""

    def new_generation(self) -> int:
        """Return a number for fresh store keys, which no kernel has used with these ranks before."""
        return time.time_ns() // 1000

    def connect(self, info: dict[str, Any]) -> None:
        self.link = Link(info, self._on_event, self._on_lost, self._on_tick)
        self._connected = True

    def greet(self, greetings: dict[int, Any]) -> None:
        for rank, hello in greetings.items():
            self.members[rank] = Member(hello["host"], hello["pid"], hello["device"], *hello["memory"])
            self.backend = hello["backend"]
            self.recovers = hello.get("recovers", True)  # kept ranks may be of an earlier release
            self.last_cell = max(self.last_cell, hello["cell"])

    def watch(self) -> None:
        """From now on, the link's thread reads the log."""
        self._watching = True

    def is_supervised(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._supervisor.is_running() and self._supervisor.status() != psutil.STATUS_ZOMBIE
        return False

    def note_death(self, rank: int, cause: str, last_output: str = "") -> None:
        with self._lock:
            if rank in self.dead:
                return
            self.dead[rank] = event = Died(cause, last_output)
            self.stuck.pop(rank, None)
        self.link.give_up_on(rank, f"the process {cause}.")
        self._on_event(rank, event)

    def end(self, idle: list[int]) -> None:
        """End every process. The `idle` ranks first get a moment to close their files."""
        try:
            if idle and self.is_supervised():
                self.link.ask(idle, "exit").within(3.0)  # each one's death is its answer
        finally:
            self._watching = False
            if self.is_supervised():
                end_process_tree(self._supervisor.pid, _SUPERVISOR_GRACE_SECONDS)
            with contextlib.suppress(psutil.Error):
                self._supervisor.wait(0)
            self.folder.retire()
            if self._connected:
                for rank in range(self.size):
                    self.note_death(rank, "was stopped with the cluster")
                self.link.close()

    def _on_event(self, rank: int, event: Event) -> None:
        if isinstance(event, Vitals):
            if member := self.members.get(rank):
                member.memory, member.device_memory = event.memory, event.device_memory
                member.stalled = event.stalled
            return
        if isinstance(event, Finished) and self.stuck.get(rank) == event.cell:
            self.stuck.pop(rank, None)
        if listener := self.listener:
            listener(rank, event)

    def _on_lost(self, rank: int) -> None:
        self.note_death(rank, "no longer answers: its host or the network may be down")

    def _on_tick(self) -> None:
        if not self._watching:
            return
        for report in self.log.new_reports():
            if report["kind"] == "ended":
                for rank, member in self.members.items():
                    if (member.host, member.pid) == (report["host"], report["pid"]):
                        self.note_death(rank, describe_exit(report["code"]), report["output"])
            elif report["kind"] == "exited":
                self._lose_all(f"was lost when the {report['role']} {describe_exit(report['code'])}")
        self._ticks += 1
        if self._ticks % _TICKS_A_SUPERVISOR_CHECK == 0 and not self.is_supervised():
            self._lose_all("was lost when the cluster's supervisor ended")

    def _lose_all(self, cause: str) -> None:
        for rank in self.alive if self._watching else ():
            self.note_death(rank, cause, self.log.text(last=10))
