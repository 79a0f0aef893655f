"""A snapshot's folder and its manifest, and finding snapshots. The folder holds a whole snapshot or none."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Optional, Union
from weakref import WeakKeyDictionary

import psutil

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state.folders import AtomicFolder, find_damage
from ezpz_nb.system.files import open_text, read_if_present, replace_privately, write_private
from ezpz_nb.system.shell import is_same_notebook

FORMAT, VERSION = "ezpz_nb.snapshot", 4
DEFAULT_PARENT = Path("outputs", "snapshots")
MANIFEST = "snapshot.json"
RANDOM = "random generators"  # stored among the variables, none of which can have this name
_NAMED = ".named"  # a folder beside the default snapshots, with a file that gives the path of each other one
_SAVER = f"{MANIFEST}.saver"  # in the subfolder of a save that is under way: its host and process
_LONGEST_SAVE_SECONDS = 24 * 3600
AUTOSAVE = "autosave"
JOB_END = "job end"
LAST_SAVE = "last save"
AUTOMATIC = (AUTOSAVE, JOB_END, LAST_SAVE)  # the reasons of the snapshots that nobody has asked for
Notebook = Mapping[str, Optional[str]]  # its path and its kernel, as `this_notebook` gives them
Where = Union[str, "os.PathLike[str]"]
# The folders of the snapshots that `read_snapshot` has open in this process, by their readers.
being_read: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()


def _folder(path: Path) -> AtomicFolder:
    return AtomicFolder(path, MANIFEST, "files-", "*", is_private=True)


@dataclass(frozen=True)
class Snapshot:
    """What a snapshot says of itself."""

    path: Path
    time: float
    ranks: int
    step: int | None  # the last that was logged, or else the most updates of an optimizer
    reason: str  # one of AUTOMATIC, or save, stop, restart, survivors or failure
    cluster: str  # the same for all processes that have handed these variables on
    torch: str
    python: str
    files: str  # the subfolder
    sizes: dict[str, int]  # of its files
    after_fault: bool = False
    # For each rank that was dead: the one whose replicas and code it gets, and its own earlier snapshot.
    stand_ins: dict[str, int] = field(default_factory=dict)
    earlier: str | None = None
    in_cell: bool = False  # the ranks were held in a running cell
    # These came with version 2.
    notebook: Notebook | None = None
    earlier_files: str | None = None  # tells `earlier` from a later snapshot at its path
    lost_tensors: list[str] = field(default_factory=list)  # the variables with tensors that are not in it
    lacks_shards: bool = False  # those of a dead rank
    # These came with version 3.
    differing: list[str] | None = None  # the named weights and values that were not equal on all ranks
    # The cell that was running or had been cut off: its `run` and `number`, and any `problem` with going on.
    cut_off: dict[str, Any] | None = None

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def launch(self) -> str:
        return launch_of(self.cluster)

    @property
    def folder(self) -> Path:
        return self.path / self.files

    def describe(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        step = "" if self.step is None else f", step {self.step}"
        return f"{shown(self.path)} ({when}{step})"

    def can_go_on_with(self, run: str | None) -> bool:
        """Whether `%ezpz_resume` can go on from it with this run of a cell, or with any."""
        return self.cut_off is not None and not self.cut_off["problem"] and run in (None, self.cut_off["run"])

    def is_of(self, notebook: Notebook) -> bool:
        return is_same_notebook(notebook, self.notebook)

    def describe_owner(self, notebook: Notebook) -> str:
        if self.is_of(notebook):
            return "this notebook"
        if self.notebook is None:
            return "an unknown notebook"
        if path := self.notebook.get("path"):
            return shown(Path(path))
        return "another kernel" if self.notebook.get("kernel") else "a script"

    def check_files(self) -> None:
        if damage := find_damage(self.folder, self.sizes):
            raise UsageError(f"{damage}. Copy the snapshot again, or choose an earlier one.")

    def write(self) -> None:
        """Make it the folder's snapshot."""
        fields = {"format": FORMAT, "version": VERSION, **asdict(self)}
        del fields["path"]
        _folder(self.path).commit(self.folder, fields)
        (self.folder / _SAVER).unlink(missing_ok=True)
        _folder(self.path).remove_subfolders(but=self.files)

    def remove(self) -> None:
        (self.path / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # the user may have put something there
            self.path.rmdir()


def launch_of(cluster: str) -> str:
    """A cluster's name is that of its launch, with a suffix after each restore."""
    return cluster.partition("+")[0]


def index_file(rank: int) -> str:
    return f"rank-{rank}.json"


def data_file(rank: int) -> str:
    return f"rank-{rank}.data"


def age_of_group(key: str) -> list[int]:
    """Sorts the keys of process groups in the order in which the groups were made."""
    return [int(number) for number in re.findall(r"\d+", key)]


def shown(path: Path) -> str:
    with contextlib.suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def read_json(file: Path) -> Any:
    try:
        with open_text(file) as text:
            return json.load(text)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or "it is cut off or damaged"
        raise UsageError(f"Cannot read {file}: {reason}. Choose another snapshot.") from None


def read(path: Path) -> Snapshot:
    if not (path / MANIFEST).is_file():
        why = "its save never finished" if _folder(path).subfolders() else f"it has no {MANIFEST}"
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
        has_cell = snapshot.cut_off is None or {"run", "number", "problem"} <= snapshot.cut_off.keys()
        if kind == FORMAT and snapshot.folder.parent == path and has_numbers and has_owner and has_cell:
            return snapshot
    except (AttributeError, KeyError, TypeError):
        pass
    raise UsageError(f"{path / MANIFEST} is not a snapshot's manifest. Choose another snapshot.")


def note_named(path: Path, parent: Path) -> None:
    """Have `listed` find a snapshot that is somewhere else, in any later process too."""
    with contextlib.suppress(OSError):  # the snapshot itself is whole
        (parent / _NAMED).mkdir(parents=True, exist_ok=True)
        replace_privately(_note_of(path, parent), shown(path))


def drop_note(path: Path, parent: Path) -> None:
    _note_of(path, parent).unlink(missing_ok=True)


def _note_of(path: Path, parent: Path) -> Path:
    return parent / _NAMED / short_name(path)


def short_name(path: Path) -> str:
    return hashlib.sha256(bytes(path)).hexdigest()[:16]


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
    unknown = [each for each in whole if each.notebook is None]
    return next(reversed(all_of(notebook, whole) or unknown), None)


def all_of(notebook: Notebook, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    own = [each for each in snapshots if each.is_of(notebook)]
    if own or notebook["path"]:
        return own
    # Scripts and consoles have no path, so all those in one folder count as one.
    return [each for each in snapshots if each.notebook and not each.notebook.get("path")]


def find(where: Where) -> Snapshot:
    """Open a snapshot by its folder, its manifest or its name in the default place."""
    path = Path(where).expanduser()
    if not path.exists() and (DEFAULT_PARENT / path).exists():
        path = DEFAULT_PARENT / path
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
        folder = _folder(path).new_subfolder()
        write_private(folder / _SAVER, {"host": socket.gethostname(), "pid": os.getpid()})
    except OSError as error:
        raise UsageError(f"Cannot write to {path or parent}: {error.strerror}. Give another path.") from None
    try:
        yield folder
    finally:
        if not _is_committed(path, folder):
            shutil.rmtree(path if is_new else folder, ignore_errors=True)


def remove_unfinished(parent: Path, may_be_saving: bool = False) -> None:
    """Remove what killed saves have left. `may_be_saving` says that other processes use the folder too."""
    for path in parent.glob("*/"):
        with contextlib.suppress(OSError):  # the user may have put something there
            subfolders = _folder(path).subfolders()
            if MANIFEST in os.listdir(path):
                continue
            if not may_be_saving or (subfolders and all(map(_is_abandoned, subfolders))):
                _folder(path).remove_subfolders()
                path.rmdir()


def _is_abandoned(subfolder: Path) -> bool:
    saver = read_if_present(subfolder / _SAVER)
    if saver and saver["host"] == socket.gethostname() and not psutil.pid_exists(saver["pid"]):
        return True
    return time.time() - subfolder.stat().st_mtime > _LONGEST_SAVE_SECONDS


def _is_ours(path: Path) -> bool:
    """Whether a save may replace what is there."""
    if not path.is_dir():
        return False
    if (path / MANIFEST).exists():
        return bool(read(path))
    # A killed save leaves only subfolders, with the ranks' files and perhaps the draft of a manifest.
    has_only_subfolders = set(path.iterdir()) == set(_folder(path).subfolders())
    return has_only_subfolders and all(file.name.startswith(("rank-", MANIFEST)) for file in path.glob("*/*"))


def _is_committed(path: Path, folder: Path) -> bool:
    with contextlib.suppress(UsageError):
        return read(path).folder == folder
    return False
