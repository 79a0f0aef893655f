"""A snapshot's folder and its manifest.

The manifest names the subfolder that holds the ranks' files, and is written last. So a folder holds a
whole snapshot or none, also while a new one replaces it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Union

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import open_text, replace_privately

FORMAT, VERSION = "ezpz_nb.snapshot", 1
DEFAULT_PARENT = Path("outputs", "snapshots")
MANIFEST = "snapshot.json"
_FILES = "files-"
Where = Union[str, "os.PathLike[str]"]


@dataclass(frozen=True)
class Snapshot:
    """What a snapshot says of itself."""

    path: Path
    time: float
    ranks: int
    step: int | None  # the last that was logged, or else the most updates of an optimizer
    reason: str  # save, autosave, job end, restart or failure
    cluster: str  # the same for all processes that have handed these variables on
    torch: str
    python: str
    files: str  # the subfolder
    sizes: dict[str, int]  # of its files
    after_fault: bool = False
    # For each rank that was dead: the one whose replicas and code it gets, and its own earlier snapshot.
    stand_ins: dict[str, int] = field(default_factory=dict)
    earlier: str | None = None
    in_cell: bool = False  # the ranks were held at a logged step

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def folder(self) -> Path:
        return self.path / self.files

    def describe(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        return f"{shown(self.path)} ({when}{'' if self.step is None else f', step {self.step}'})"

    def check_files(self) -> None:
        for name, size in self.sizes.items():
            file = self.folder / name
            if not file.is_file() or file.stat().st_size != size:
                problem = "cut off or changed" if file.is_file() else "missing"
                raise UsageError(f"{file} is {problem}: copy the snapshot again, or choose an earlier one.")

    def write(self) -> None:
        """Make it the folder's snapshot."""
        fields = {"format": FORMAT, "version": VERSION, **asdict(self)}
        del fields["path"]
        replace_privately(self.path / MANIFEST, json.dumps(fields, indent=1))
        for synced in (self.path / MANIFEST, self.folder, self.path):
            descriptor = os.open(synced, os.O_RDONLY)
            with contextlib.suppress(OSError):  # not every file system syncs folders
                os.fsync(descriptor)
            os.close(descriptor)
        for old in set(self.path.glob(f"{_FILES}*")) - {self.folder}:
            shutil.rmtree(old, ignore_errors=True)

    def remove(self) -> None:
        (self.path / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # the user may have put something there
            self.path.rmdir()


def index_file(rank: int) -> str:
    return f"rank-{rank}.json"


def data_file(rank: int) -> str:
    return f"rank-{rank}.data"


def shown(path: Path) -> str:
    with contextlib.suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def read_json(file: Path) -> Any:
    try:
        with open_text(file) as text:
            return json.load(text)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is cut off or damaged"
        raise UsageError(f"Cannot read {file}: {reason}. Choose another snapshot.") from None


def read(path: Path) -> Snapshot:
    if not (path / MANIFEST).is_file():
        why = "its save never finished" if any(path.glob(f"{_FILES}*")) else f"it has no {MANIFEST}"
        raise UsageError(f"{path} is no snapshot: {why}. %ezpz_cluster snapshots lists those there are.")
    fields = read_json(path / MANIFEST)
    try:
        kind, version = fields.pop("format"), fields.pop("version")
        if kind == FORMAT and version > VERSION:
            raise UsageError(
                f"{path} has format {version}, and this ezpz_nb reads up to {VERSION}: upgrade ezpz_nb."
            )
        snapshot = Snapshot(path, **fields)
        if (
            kind == FORMAT
            and snapshot.folder.parent == path
            and snapshot.ranks > 0 <= snapshot.size + snapshot.time
        ):
            return snapshot
    except (AttributeError, KeyError, TypeError):
        pass
    raise UsageError(f"{path / MANIFEST} is not a snapshot's manifest. Choose another snapshot.")


def listed(*others: Path) -> list[Snapshot]:
    """Return the snapshots in the default place and at `others`, oldest first."""
    found = []
    for path in {*DEFAULT_PARENT.absolute().glob("*/"), *others}:
        with contextlib.suppress(UsageError):
            found.append(read(path))
    return sorted(found, key=lambda snapshot: snapshot.time)


def find(where: Where | None, *others: Path) -> Snapshot:
    """Open a snapshot by its folder, its manifest or its name in the default place; or else the latest."""
    if where is None:
        if not (found := listed(*others)):
            raise UsageError(f"There is no snapshot in {DEFAULT_PARENT.absolute()}: give a path.")
        return found[-1]
    path = Path(where).expanduser()
    path = DEFAULT_PARENT / path if not path.exists() and (DEFAULT_PARENT / path).exists() else path
    if not path.exists():
        raise UsageError(f"There is no {path.absolute()}. %ezpz_cluster snapshots lists those there are.")
    return read((path.parent if path.name == MANIFEST else path).absolute())


@contextlib.contextmanager
def draft(where: Where | None, parent: Path = DEFAULT_PARENT) -> Iterator[Path]:
    """Yield a new subfolder for the ranks' files. It is removed unless a manifest names it in the end."""
    path = Path(where).expanduser().absolute() if where is not None else None
    try:
        if path is None:
            parent.mkdir(parents=True, exist_ok=True)
            stamp = time.strftime("%Y-%m-%d-%H%M%S-")
            path = Path(tempfile.mkdtemp(prefix=stamp, dir=parent)).absolute()
        elif path.exists() and not _is_ours(path):
            raise UsageError(f"{path} exists and is no snapshot: choose another path.")
        is_new = where is None or not path.exists()
        path.mkdir(0o700, parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=_FILES, dir=path))
    except OSError as error:
        raise UsageError(f"Cannot write to {path or parent}: {error.strerror}. Give another path.") from None
    try:
        yield folder
    finally:
        if not _names(path, folder):
            shutil.rmtree(path if is_new else folder, ignore_errors=True)


def remove_unfinished(parent: Path) -> None:
    """Remove what killed saves have left in a folder where none is in progress."""
    for path in parent.glob("*/"):
        with contextlib.suppress(OSError):  # the user may have put something there
            if MANIFEST not in os.listdir(path):
                for folder in path.glob(f"{_FILES}*"):
                    shutil.rmtree(folder)
                for file in path.glob(f".{MANIFEST}.*"):
                    file.unlink()
                path.rmdir()


def _is_ours(path: Path) -> bool:
    if not path.is_dir():
        return False
    if (path / MANIFEST).exists():
        return bool(read(path))
    drafts = all(each.name.startswith(_FILES) for each in path.iterdir())
    return drafts and all(file.name.startswith("rank-") for file in path.glob("*/*"))


def _names(path: Path, folder: Path) -> bool:
    with contextlib.suppress(UsageError):
        return read(path).folder == folder
    return False
