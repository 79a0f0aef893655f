"""A checkpoint's folder. It changes from the old contents to the new with one rename.

path/checkpoint.json    the version, and which data folder is complete
path/data-<id>/         the backend's files, and from version 2 each rank's own
"""

from __future__ import annotations

import fcntl
import fnmatch
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from ezpz_nb.dist.collectives import barrier, gather_objects
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.state import pickling
from ezpz_nb.state.folders import AtomicFolder, find_damage, flush

VERSION = 2
MANIFEST = "checkpoint.json"
_DATA_PREFIX, _DATA_ID = "data-", "[0-9a-f]" * 12
_FACTS = {"format": str, "backend": str, "world_size": int, "steps": int, "data": str, "files": dict}


@dataclass(frozen=True)
class Saved:
    """A checkpoint's data folder, and the facts in its manifest."""

    folder: Path
    facts: dict[str, Any]

    def write_extra(self, rank: int, extra: Any) -> None:
        if rank == 0 or extra is not None:
            save_object(extra, self.folder / _extra_name(rank))

    def extra(self, rank: int) -> Any:
        """The rank's own, or rank 0's if it gave none."""
        return load_object(self.folder / _extra_name(rank if _extra_name(rank) in self.facts["files"] else 0))

    def write_progress(self, rank: int, progress: dict[str, Any]) -> None:
        save_object(progress, self.folder / f"progress-{rank}.pt")

    def progress(self, rank: int) -> dict[str, Any] | None:
        """What a rank needs beside the tensors to go on exactly. Version 1 has none."""
        if self.facts["ezpz_nb_checkpoint"] == 1:
            return None
        return load_object(self.folder / f"progress-{rank}.pt")


def _extra_name(rank: int) -> str:
    return f"extra-{rank}.pt" if rank else "extra.pt"


def save_object(value: Any, file: Path) -> None:
    """This is plain cloudpickle, so that `torch.load` reads the file without ezpz_nb."""
    torch.save(value, file, pickle_module=cloudpickle)


def load_object(file: Path) -> Any:
    return torch.load(file, map_location="cpu", pickle_module=pickling, weights_only=False)


def together(action: Callable[[], Any], doing: str, distributed: bool, first_only: bool = False) -> Any:
    """Run `action`, and raise on every rank if it failed on any. With `first_only`, share rank 0's result."""
    result, failure, cause = None, None, None
    rank = dist.get_rank() if distributed else 0
    if rank == 0 or not first_only:
        try:
            result = action()
        except EzpzError as error:
            failure = error
        except Exception as error:
            where = f" on rank {rank}" if rank else ""
            failure, cause = EzpzError(f"Could not {doing}{where}: {type(error).__name__}: {error}"), error
    reports: list[Any] = [(failure, result if first_only else None)]
    if distributed:
        reports = gather_objects(reports[0], None)
    for reported, _ in reports:
        if reported is not None:
            raise reported from cause
    return reports[0][1] if first_only else result


@contextmanager
def writing(path: Any, distributed: bool, facts: dict[str, Any]) -> Iterator[Saved]:
    """Collective: yield a new data folder to fill. Only if all goes well does it replace the old one."""
    doing = f"save a checkpoint in {path}"
    with ExitStack() as stack:
        _wait_for_all_ranks(distributed)
        folder = together(lambda: _begin(_root(path), stack), doing, distributed, first_only=True)
        draft = Saved(folder, dict(facts))
        together(lambda: _require_shared(folder), doing, distributed)
        yield draft
        _wait_for_all_ranks(distributed)  # every rank has closed its files
        together(lambda: _commit(draft), doing, distributed, first_only=True)


@contextmanager
def reading(path: Any, distributed: bool) -> Iterator[Saved]:
    """Collective: yield the complete checkpoint in `path`. Other processes wait to save there meanwhile."""
    doing = f"load the checkpoint in {path}"
    with ExitStack() as stack:
        _wait_for_all_ranks(distributed)
        saved = together(lambda: _verified(_root(path), stack), doing, distributed, first_only=True)
        together(lambda: _require_shared(saved.folder), doing, distributed)
        yield saved
        _wait_for_all_ranks(distributed)  # every rank has read its files


def _wait_for_all_ranks(distributed: bool) -> None:
    if distributed:
        barrier()


def _lock(root: Path, kind: int, stack: ExitStack) -> None:
    """Lock the folder until `stack` closes. Rank 0 does this for all ranks.

    The others must have arrived by then, since one that uses the folder by itself could never join rank 0.
    """
    # Some parallel file systems have no locks, and the caller reports a folder that is missing.
    with suppress(OSError):
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, kind)


def _folder(root: Path) -> AtomicFolder:
    return AtomicFolder(root, MANIFEST, _DATA_PREFIX, _DATA_ID, is_private=False)


def _root(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise UsageError(f"A checkpoint's path must name a folder, not {path!r}.")
    return Path(path).expanduser().absolute()


def _require_shared(folder: Path) -> None:
    with suppress(OSError):
        os.listdir(folder.parent)  # makes NFS forget that the folder was missing
    if not folder.is_dir():
        raise UsageError(
            f"Rank {dist.get_rank()} cannot see {folder.parent}: use a folder that all nodes share."
        )


def _begin(root: Path, stack: ExitStack) -> Path:
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file, and a checkpoint is a folder: choose another path.")
    root.mkdir(parents=True, exist_ok=True)
    _lock(root, fcntl.LOCK_EX, stack)
    if (root / MANIFEST).exists():
        _manifest(root)  # this raises for the file of another program or a newer version, which must stay
    stack.callback(_sweep, root)
    return _folder(root).new_subfolder()


def _commit(draft: Saved) -> None:
    folder = draft.folder
    files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
    sizes = {name: file.stat().st_size for name, file in files.items()}
    for file in files.values():
        flush(file)
    facts = {"ezpz_nb_checkpoint": VERSION, **draft.facts, "data": folder.name, "files": sizes}
    _folder(folder.parent).commit(folder, facts)


def _sweep(root: Path) -> None:
    """Remove the data that the manifest does not name: the last checkpoint's, or a failed save's."""
    with suppress(OSError, EzpzError):
        current = _manifest(root)["data"] if (root / MANIFEST).exists() else None
        _folder(root).remove_subfolders(but=current)


def _manifest(root: Path) -> dict[str, Any]:
    file = root / MANIFEST
    try:
        facts = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"There is no checkpoint in {root}: {file} is missing.") from None
    except (ValueError, RecursionError):
        facts = None
    version = facts.get("ezpz_nb_checkpoint") if isinstance(facts, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"{file} has version {version}, and this ezpz_nb reads up to {VERSION}: upgrade ezpz_nb."
        )
    whole = version in (1, VERSION) and all(isinstance(facts.get(key), kind) for key, kind in _FACTS.items())
    if not whole or not fnmatch.fnmatchcase(facts["data"], _DATA_PREFIX + _DATA_ID):
        raise UsageError(f"{file} is damaged, or is not an ezpz_nb checkpoint's: choose another folder.")
    return facts


def _verified(root: Path, stack: ExitStack) -> Saved:
    _lock(root, fcntl.LOCK_SH, stack)
    facts = _manifest(root)
    folder = root / facts["data"]
    if damage := find_damage(folder, facts["files"]):
        raise UsageError(f"The checkpoint is incomplete: {damage}. Copy it again, or load another.")
    return Saved(folder, facts)
