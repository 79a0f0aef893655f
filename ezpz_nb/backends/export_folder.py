"""Writes an export beside its place, and then moves it there. The folder may have other files, which stay."""

from __future__ import annotations

import fcntl
import filecmp
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state.folders import flush

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DRAFT_PREFIX, _DRAFT_ID = ".ezpz_nb-export-", "[0-9a-f]" * 12
_ABANDONED_SECONDS = 24 * 3600
_PART = re.compile(r"model-[0-9]{5}-of-[0-9]{5}\.safetensors")


def part_name(number: int, count: int) -> str:
    return WEIGHTS if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"


def check_folder(folder: Path, writes_config: bool, is_transformer: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and an export is a folder: choose another path.")
    if not writes_config:
        return
    if (folder / "adapter_config.json").exists():
        raise UsageError(
            f"{folder} holds an adapter, which from_pretrained would apply to this model: "
            "choose another folder."
        )
    if (config := folder / "config.json").exists() and not _is_models_config(config, is_transformer):
        raise UsageError(
            f"{config} is not a model's configuration, and the export would replace it: "
            "choose another folder, or rename that file."
        )


def _is_models_config(file: Path, is_transformer: bool) -> bool:
    """Only transformers marks its own. For other models, weights beside the file have to do."""
    try:
        config = json.loads(file.read_bytes())
    except ValueError:
        return False
    is_marked = isinstance(config, dict) and ("model_type" in config or "transformers_version" in config)
    return is_marked or (not is_transformer and any(file.parent.glob("*.safetensors")))


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder on the same file system, for `publish`."""
    home = folder if folder.is_dir() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    work = home / (_DRAFT_PREFIX + uuid.uuid4().hex[:12])
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        work.mkdir()
        _lock(work, stack, fcntl.LOCK_EX)
        (work / "new").mkdir()
        yield work / "new"
    _remove_drafts_of_killed_writers(home)


def _lock(folder: Path, stack: ExitStack, kind: int) -> bool:
    """Some parallel file systems have no locks."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, kind)
        return True
    return False


def _remove_drafts_of_killed_writers(home: Path) -> None:
    """A lock may not be seen from another host, so a draft must also have been idle for a day."""
    for work in home.glob(_DRAFT_PREFIX + _DRAFT_ID):
        with ExitStack() as stack, suppress(OSError):
            is_old = time.time() - work.stat().st_mtime > _ABANDONED_SECONDS
            if is_old and _lock(work, stack, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(work)


def publish(draft: Path, folder: Path) -> None:
    files = [file for file in sorted(draft.rglob("*")) if file.is_file()]
    mode = draft.stat().st_mode & 0o666  # as the umask has it; safetensors may make its files private
    for file in files:
        file.chmod(mode)
        flush(file)
    flush(draft)
    if not folder.exists():
        with suppress(FileExistsError):
            draft.rename(folder)
            flush(folder.parent)
            return
    with ExitStack() as stack:
        _lock(folder, stack, fcntl.LOCK_EX)
        _move_into(folder, draft, [file.relative_to(draft) for file in files])
    flush(folder)


def _move_into(folder: Path, draft: Path, names: list[Path]) -> None:
    """Several renames are not atomic. So the old weights leave first and the new ones come last.

    A reader, or a kill, between the two finds no weights, and never a mixture of two exports.
    """
    changed = [name for name in names if _must_replace(folder / name, draft / name)]
    stale = []
    if any(str(name) in (WEIGHTS, INDEX) for name in names):
        weights = [name for name in os.listdir(folder) if name in (WEIGHTS, INDEX) or _PART.fullmatch(name)]
        stale = [Path(name) for name in weights if Path(name) not in names]
    if len(changed) == 1 and not stale:
        _rename(draft / changed[0], folder / changed[0])
        return
    leaving = sorted((name for name in changed + stale if (folder / name).exists()), key=_order, reverse=True)
    moves = [(folder / name, draft.parent / "old" / name) for name in leaving]
    moves += [(draft / name, folder / name) for name in sorted(changed, key=_order)]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            _rename(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.rename(source)
        raise


def _must_replace(old: Path, new: Path) -> bool:
    if old.is_dir():
        raise UsageError(f"{old} is a folder, and the export has a file of that name: choose another path.")
    if not old.exists() or _order(old):
        return True
    # PEFT writes a blank model card, which must not replace the user's own text.
    return old.name != "README.md" and not filecmp.cmp(old, new, shallow=False)


def _order(name: Path) -> int:
    """Settings, then the parts, and then the files with which a loader begins."""
    if _PART.fullmatch(name.name):
        return 1
    return 2 if name.name.endswith((".safetensors", ".index.json")) else 0


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
