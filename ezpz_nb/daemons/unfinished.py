"""A head's note that it is busy with a launch which has no kernel, and that no kernel could attach to.

That is during a last save, and while a caretaker replaces the ranks. A start of the same notebook waits.
If a caretaker's last save fails, a note of that stays for the next start to show.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.system.files import read_if_present, write_private
from ezpz_nb.system.state_dir import state_home

RENEWAL_SECONDS = 0.5
_STALE_SECONDS = 15.0  # a head that was killed leaves its note behind
_FORGOTTEN_SECONDS = 3600.0


class Note:
    def __init__(self) -> None:
        self._path = state_home() / "unfinished" / f"{os.urandom(8).hex()}.json"
        self._written_at = 0.0

    def renew(self, doing: str, folder: ClusterDir, record: Mapping[str, Any]) -> None:
        if time.time() < self._written_at + RENEWAL_SECONDS:
            return
        self._written_at = time.time()
        _write(self._path, record, doing=doing, folder=str(folder.path))

    def remove(self) -> None:
        if self._written_at:
            self._written_at = 0.0
            self._path.unlink(missing_ok=True)


def _write(path: Path, record: Mapping[str, Any], **fields: str) -> None:
    owner = {key: record.get(key) for key in ("notebook", "cwd", "host", "supervisor")}
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, exist_ok=True)
        write_private(path, {**owner, **fields, "time": time.time()})


def note_failure(folder: ClusterDir, text: str) -> None:
    if record := folder.read_record():
        _write(state_home() / "unfinished" / f"{folder.path.name}.failed", record, text=text)


def take_failures(is_ours: Callable[[Mapping[str, Any]], bool]) -> list[str]:
    texts = []
    for path in sorted((state_home() / "unfinished").glob("[!.]*.failed")):
        if (note := read_if_present(path)) and is_ours(note):
            path.unlink(missing_ok=True)
            texts.append(note["text"])
    return texts


def all_notes() -> list[dict[str, Any]]:
    found = []
    for path in (state_home() / "unfinished").glob("[!.]*.json"):
        if note := read_if_present(path):
            age = time.time() - note["time"]
            if age < _STALE_SECONDS:
                found.append(note)
            elif age > _FORGOTTEN_SECONDS:
                path.unlink(missing_ok=True)
    return found
