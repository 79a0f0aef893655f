"""A launch's private folder: its log, its record, and which processes run it.

The folder of a job that a cell has submitted has the same form. It holds a record while the job is queued,
and the head's address once the job runs.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.system.files import (
    CLIENT_CONNECTION,
    ENGINE_CONNECTION,
    RECORD,
    has_record,
    read_if_present,
    write_private,
)
from ezpz_nb.system.processes import is_running
from ezpz_nb.system.state_dir import state_home, writing_in

RECORD_VERSION = 4
KIND = "cluster"
LOG_BYTES = 1 << 18  # reserved on disk for the launcher's output
IDLE_MINUTES = 10  # how long a head waits with no ranks, as after a failed start
_LOG_LIFETIME_SECONDS = 7 * 24 * 3600
_HEAD_ADDRESS = "head.json"
_WANTED = "wanted"
_PROGRESS = "progress.json"
_CELL = "cell.json"

# The kernel that holds the lease of a head on its own host, the kernel that waits for a queued job, and the
# process that stands in for an absent kernel.
Role = Literal["kernel", "submitter", "caretaker"]


def identify(process: psutil.Process) -> list[float]:
    """Return the pid and the start time. That is counted from boot, so setting the clock does not move it."""
    return [process.pid, round(process.create_time() - psutil.boot_time(), 2)]


def find_process(identity: list[float] | None) -> psutil.Process | None:
    """Return the very process that `identify` described, if it still runs."""
    if not identity:
        return None
    pid, started = identity
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        if abs(identify(process)[1] - started) <= 1.5 and is_running(process):
            return process
    return None


def head_may_be_running(record: Mapping[str, Any]) -> bool:
    """On another host there is only the record to go by, which a killed job leaves behind."""
    return record["host"] != socket.gethostname() or find_process(record["supervisor"]) is not None


class ClusterDir(NamedTuple):  # not a dataclass, since the head must be quick to import
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "launch.log"

    @property
    def record(self) -> Path:
        return self.path / RECORD

    def write(self, name: str, content: dict[str, Any]) -> None:
        with writing_in(self.path):
            write_private(self.path / name, content)

    def write_record(self, record: dict[str, Any]) -> None:
        self.write(self.record.name, {"version": RECORD_VERSION, **record})

    def read_record(self) -> dict[str, Any] | None:
        return read_if_present(self.record)

    def has_record(self) -> bool:
        return has_record(self.path)

    def note_progress(self, text: str, deadline: float) -> None:
        """Say how far the last save is, and how long it may take."""
        with contextlib.suppress(OSError, EzpzError):
            self.write(_PROGRESS, {"text": text, "deadline": deadline})

    def progress(self) -> dict[str, Any]:
        return read_if_present(self.path / _PROGRESS) or {}

    def note_cell(self, details: dict[str, Any]) -> None:
        """Store what a caretaker needs to go on with the running cell on new ranks."""
        with contextlib.suppress(OSError, EzpzError):
            self.write(_CELL, details)

    def cell_details(self) -> dict[str, Any]:
        return read_if_present(self.path / _CELL) or {}

    def drop_record(self) -> None:
        """From now on nothing can attach to the launch, and nothing waits for its last save."""
        self.record.unlink(missing_ok=True)

    def note_notebook(self, notebook: dict[str, str | None]) -> None:
        if record := self.read_record():
            self.write_record({**record, "notebook": notebook})

    def write_head_address(self, address: dict[str, Any]) -> None:
        self.write(_HEAD_ADDRESS, address)

    def read_head_address(self) -> dict[str, Any] | None:
        """Return the head's addresses, port and key, and when it began. None means that it is not serving."""
        with contextlib.suppress(OSError):
            os.listdir(self.path)  # NFS otherwise remembers that the file was missing
            return read_if_present(self.path / _HEAD_ADDRESS)
        return None

    def note_lease_end(self, when: float | None) -> None:
        with contextlib.suppress(OSError, EzpzError):  # the time is only shown to the user
            self.write("lease.json", {"ends": when})

    def lease_end(self) -> float | None:
        """Return when the cluster ends unless a kernel attaches. None means that it still has a kernel."""
        return (read_if_present(self.path / "lease.json") or {}).get("ends")

    def take_role(self, role: Role, process: psutil.Process | None = None) -> None:
        self.write(f"{role}.json", {"process": identify(process or psutil.Process())})

    def drop_role(self, role: Role) -> None:
        (self.path / f"{role}.json").unlink(missing_ok=True)

    def holder(self, role: Role) -> psutil.Process | None:
        """Return the process that has taken the role, if it still runs on this host."""
        content = read_if_present(self.path / f"{role}.json") or {}
        return find_process(content.get("process"))

    def mark_wanted(self) -> None:
        with writing_in(self.path):
            (self.path / _WANTED).touch()

    def unmark_wanted(self) -> None:
        (self.path / _WANTED).unlink(missing_ok=True)

    def is_wanted(self) -> bool:
        """Return whether a kernel has asked to attach, so that the caretaker must leave."""
        return os.path.exists(self.path / _WANTED)

    def retire(self) -> None:
        """Remove the keys and leave the logs."""
        for name in (CLIENT_CONNECTION, ENGINE_CONNECTION, _HEAD_ADDRESS, RECORD, _CELL):
            (self.path / name).unlink(missing_ok=True)
        self.drop_role("kernel")
        with contextlib.suppress(OSError):
            os.truncate(self.log, self.log.stat().st_size)  # gives back the room that was reserved
        with contextlib.suppress(OSError):
            (self.path / "ended").touch()


def all_folders() -> list[ClusterDir]:
    return [ClusterDir(path) for path in sorted((state_home() / "runs").glob(f"{KIND}-*"))]


def queued_job_folders() -> list[ClusterDir]:
    return [ClusterDir(path.parent) for path in sorted((state_home() / "batch").glob("*/cluster.json"))]


def remove_old_logs() -> None:
    home = state_home()
    for mark in (*home.glob(f"runs/{KIND}-*/ended"), *home.glob("batch/*/ended")):
        with contextlib.suppress(OSError):
            if time.time() - mark.stat().st_mtime > _LOG_LIFETIME_SECONDS:
                shutil.rmtree(mark.parent)
