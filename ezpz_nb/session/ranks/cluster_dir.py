"""A cluster's private folder: its log, who runs it, and which kernel owns it.

The folder of a job that a cell has submitted serves as one too: it has a record while the job is awaited.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.system.files import CLIENT_CONNECTION, ENGINE_CONNECTION, read_if_present, write_private
from ezpz_nb.system.processes import is_running
from ezpz_nb.system.state_dir import state_home, writing_in

RECORD_VERSION = 2
KIND = "cluster"
_KEEP_LOGS_SECONDS = 7 * 24 * 3600
Role = Literal["owner", "attaching", "caretaker", "supervisor", "deputy"]
_SHARED_ROLES = ("attaching", "deputy")  # each kernel that comes has one, and must not hide another's


def identify(process: psutil.Process) -> list[float]:
    # The time since boot, which unlike the time of day does not move when the clock is set.
    return [process.pid, round(process.create_time() - psutil.boot_time(), 2)]


def find_process(identity: list[float] | None) -> psutil.Process | None:
    """Return the very process that `identify` described, if it still runs."""
    with contextlib.suppress(psutil.Error):
        if identity:
            process = psutil.Process(int(identity[0]))
            if abs(identify(process)[1] - identity[1]) <= 1.5 and is_running(process):
                return process
    return None


def _role_file(role: Role, pid: int | str) -> str:
    return f"{role}-{pid}.json" if role in _SHARED_ROLES else f"{role}.json"


@dataclass(frozen=True)
class ClusterDir:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "launch.log"

    @property
    def record(self) -> Path:
        return self.path / "cluster.json"

    def write(self, name: str, content: dict[str, Any]) -> None:
        with writing_in(self.path):
            write_private(self.path / name, content)

    def write_record(self, record: dict[str, Any]) -> None:
        self.write(self.record.name, {"version": RECORD_VERSION, **record})

    def read_record(self) -> dict[str, Any] | None:
        return read_if_present(self.record)

    def drop_record(self) -> None:
        self.record.unlink(missing_ok=True)

    def note_notebook(self, notebook: dict[str, str | None]) -> None:
        if record := self.read_record():
            self.write_record({**record, "notebook": notebook})

    def note_lease_end(self, when: float | None) -> None:
        with contextlib.suppress(OSError, EzpzError):  # it is only for telling
            self.write("lease.json", {"ends": when})

    def lease_end(self) -> float | None:
        """When the supervisor will end the cluster, unless a kernel comes. None until it has missed one."""
        return (read_if_present(self.path / "lease.json") or {}).get("ends")

    def take_role(self, role: Role, process: psutil.Process | None = None) -> None:
        process = process or psutil.Process()
        self.write(_role_file(role, process.pid), {"process": identify(process)})

    def drop_role(self, role: Role) -> None:
        (self.path / _role_file(role, os.getpid())).unlink(missing_ok=True)

    def holder(self, role: Role) -> psutil.Process | None:
        return next(iter(self.holders(role)), None)

    def holders(self, role: Role) -> list[psutil.Process]:
        files = self.path.glob(_role_file(role, "*"))
        found = (find_process((read_if_present(file) or {}).get("process")) for file in files)
        return [process for process in found if process]

    def is_wanted(self) -> bool:
        """Whether a kernel has the cluster, or is about to. It is the owner before it stops attaching."""
        return bool(self.holder("attaching") or self.holder("owner"))

    def retire(self) -> None:
        """Remove the keys and leave the logs."""
        for name in (CLIENT_CONNECTION, ENGINE_CONNECTION, self.record.name, "owner.json"):
            (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.truncate(self.log, self.log.stat().st_size)  # gives back the room that was reserved
        with contextlib.suppress(OSError):
            (self.path / "ended").touch()


def all_folders() -> list[ClusterDir]:
    return [ClusterDir(path) for path in sorted((state_home() / "runs").glob(f"{KIND}-*"))]


def job_folders() -> list[ClusterDir]:
    """Those of jobs that are awaited."""
    return [ClusterDir(path.parent) for path in sorted((state_home() / "batch").glob("*/cluster.json"))]


def remove_old_logs() -> None:
    for mark in (*state_home().glob(f"runs/{KIND}-*/ended"), *state_home().glob("batch/*/ended")):
        with contextlib.suppress(OSError):
            if time.time() - mark.stat().st_mtime > _KEEP_LOGS_SECONDS:
                shutil.rmtree(mark.parent)
