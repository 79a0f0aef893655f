"""A folder whose contents change from the old to the new with one rename. Snapshots and checkpoints use it.

The data is written into a new subfolder. A manifest that names this subfolder is then put in place of the
old manifest, so a reader finds the old contents or the new, even if the writer is killed.
"""

from __future__ import annotations

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class AtomicFolder:
    path: Path
    manifest_name: str
    subfolder_prefix: str
    subfolder_pattern: str  # a glob that matches what follows the prefix, and nothing of the user's
    is_private: bool  # only this user may read it

    @property
    def manifest(self) -> Path:
        return self.path / self.manifest_name

    def subfolders(self) -> list[Path]:
        return list(self.path.glob(self.subfolder_prefix + self.subfolder_pattern))

    def new_subfolder(self) -> Path:
        mode = 0o700 if self.is_private else 0o777
        self.path.mkdir(mode, parents=True, exist_ok=True)
        subfolder = self.path / (self.subfolder_prefix + uuid.uuid4().hex[:12])
        subfolder.mkdir(mode)
        return subfolder

    def commit(self, subfolder: Path, manifest: Mapping[str, Any]) -> None:
        """Make a subfolder the folder's contents. Its files must have been flushed already."""
        draft = subfolder / self.manifest_name
        draft.touch(0o600 if self.is_private else 0o666)
        draft.write_text(json.dumps(manifest, indent=1) + "\n")
        flush(draft)
        flush(subfolder)
        draft.replace(self.manifest)
        flush(self.path)

    def remove_subfolders(self, but: str | None = None) -> None:
        """Remove the earlier contents, and what failed or killed writers have left."""
        for subfolder in self.subfolders():
            if subfolder.name != but:
                shutil.rmtree(subfolder, ignore_errors=True)


def flush(path: Path) -> None:
    """Wait until a file, or the list of a folder's entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # not every file system can sync a folder
            raise
    finally:
        os.close(descriptor)


def find_damage(subfolder: Path, sizes: Mapping[str, int]) -> str | None:
    """Describe the first file that does not have the size which the manifest gives."""
    for name, expected in sizes.items():
        file = subfolder / name
        if not file.is_file():
            return f"{file} is missing"
        if (size := file.stat().st_size) != expected:
            return f"{file} is cut off or changed: it has {size} bytes, not {expected}"
    return None
