"""A snapshot's folder and its manifest.

The manifest names the subfolder that holds the ranks' files, and is written last. So a folder holds a
whole snapshot or none, also while a new one replaces it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Optional, Union

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import open_text, replace_privately

FORMAT, VERSION = "ezpz_nb.snapshot", 2
DEFAULT_PARENT = Path("outputs", "snapshots")
MANIFEST = "snapshot.json"
_FILES = "files-"
_NAMED = ".named"  # among the snapshots that have no name, a file with the path of each that has
Notebook = Mapping[str, Optional[str]]  # its path and its kernel, as `this_notebook` gives them
Where = Union[str, "os.PathLike[str]"]


@dataclass(frozen=True)
class Snapshot:
    """What a snapshot says of itself."""

    path: Path
    time: float
    ranks: int
    step: int | None  # the last that was logged, or else the most updates of an optimizer
    reason: str  # save, autosave, job end, stop, restart, survivors or failure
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
    # These came with version 2.
    notebook: Notebook | None = None
    earlier_files: str | None = None  # tells `earlier` from a later snapshot at its path
    lost_tensors: list[str] = field(default_factory=list)  # the variables with tensors that are not in it
    lacks_shards: bool = False  # those of a dead rank

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def folder(self) -> Path:
        return self.path / self.files

    def describe(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        return f"{shown(self.path)} ({when}{'' if self.step is None else f', step {self.step}'})"

    def is_of(self, notebook: Notebook) -> bool:
        return any(value and value == (self.notebook or {}).get(key) for key, value in notebook.items())

    def describe_owner(self, notebook: Notebook) -> str:
        if self.is_of(notebook):
            return "this notebook"
        if self.notebook is None:
            return "an unknown notebook"
        if path := self.notebook.get("path"):
            return shown(Path(path))
        return "another kernel" if self.notebook.get("kernel") else "a script"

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
        has_numbers = snapshot.ranks > 0 and snapshot.size >= 0 and snapshot.time >= 0
        has_owner = all(isinstance(each or "", str) for each in (snapshot.notebook or {}).values())
        if kind == FORMAT and snapshot.folder.parent == path and has_numbers and has_owner:
            return snapshot
    except (AttributeError, KeyError, TypeError):
        pass
    raise UsageError(f"{path / MANIFEST} is not a snapshot's manifest. Choose another snapshot.")


def note_named(path: Path, parent: Path) -> None:
    """Have `listed` find a snapshot that is somewhere else, in any later process too."""
    with contextlib.suppress(OSError):  # the snapshot itself is whole
        (parent / _NAMED).mkdir(parents=True, exist_ok=True)
        replace_privately(parent / _NAMED / hashlib.sha256(bytes(path)).hexdigest()[:16], shown(path))


def listed(*others: Path, parent: Path = DEFAULT_PARENT) -> list[Snapshot]:
    """Return the snapshots in `parent`, those that are noted there, and `others`; oldest first."""
    paths, found = {*parent.absolute().glob("*/"), *others}, {}
    for note in (parent / _NAMED).glob("[!.]*"):
        with contextlib.suppress(OSError):
            paths.add(Path(os.fsdecode(note.read_bytes())).absolute())
    for path in paths:
        with contextlib.suppress(UsageError, OSError):  # another user's cannot be read
            found[os.path.realpath(path)] = read(path)
    return sorted(found.values(), key=lambda snapshot: snapshot.time)


def latest_of(notebook: Notebook, snapshots: Sequence[Snapshot]) -> Snapshot | None:
    """Return the latest that this notebook saved. Where that is not known, one that it may have saved."""
    whole = [each for each in snapshots if not each.lacks_shards]
    own = [each for each in whole if each.is_of(notebook)]
    # A script or a console has no name, so the folder has to stand for it.
    nameless = [
        each for each in whole if each.notebook and not (each.notebook.get("path") or notebook["path"])
    ]
    unknown = [each for each in whole if each.notebook is None]
    return next(reversed(own or nameless or unknown), None)


def find(where: Where) -> Snapshot:
    """Open a snapshot by its folder, its manifest or its name in the default place."""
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
