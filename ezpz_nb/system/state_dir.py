"""The user's private folder, which every node sees, and reading and writing with errors for the user."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import open_text, replace_privately

_MAX_CHARACTERS = 256 * 2**20  # a PBS nodefile has a line for each process


def state_home(environ: Mapping[str, str] | None = None) -> Path:
    """Return `$EZPZ_NB_HOME`, else `~/.ezpz_nb`. It may not exist yet."""
    if environ is None:
        environ = os.environ
    home = environ.get("EZPZ_NB_HOME") or "~/.ezpz_nb"
    return Path(os.path.abspath(os.path.expanduser(home)))


def state_folder(name: str, environ: Mapping[str, str] | None = None) -> Path:
    home = state_home(environ)
    _make_private(home, exist_ok=True, named_in_errors=home)
    return _make_private(home / name, exist_ok=True, named_in_errors=home)


def name_run_dir(kind: str) -> Path:
    """Choose a folder for one run, without creating it."""
    return state_home() / "runs" / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def new_run_dir(kind: str) -> Path:
    """Create a folder under `runs/` that no one else can read or will be given."""
    return create_run_dir(name_run_dir(kind))


def create_run_dir(path: Path) -> Path:
    state_folder("runs")
    return _make_private(path, exist_ok=False, named_in_errors=path.parent)


def require_room(size: int) -> None:
    """Raise unless `size` bytes can be written. A disk's free space would not show a full quota."""
    runs = state_folder("runs")
    with writing_in(runs), tempfile.TemporaryFile(dir=runs) as file:
        file.write(bytes(size))


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Turn an OSError in the state folder into an error that tells the user what to do."""
    try:
        yield
    except OSError as error:
        remedy = "set EZPZ_NB_HOME to a folder that every host can write"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = f"make room there, or {remedy}"
        raise UsageError(f"Cannot write in {folder} ({error.strerror}): {remedy}.") from None


def _make_private(folder: Path, exist_ok: bool, named_in_errors: Path) -> Path:
    with writing_in(named_in_errors):
        folder.mkdir(mode=0o700, parents=True, exist_ok=exist_ok)
    return folder


def write_whole(path: Path, text: str) -> Path:
    try:
        replace_privately(path, text)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path} ({error.strerror}): check its folder and your quota."
        ) from None
    return path


def read_text(path: str | Path, what: str) -> str:
    try:
        with open_text(path, errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path} ({error.strerror}): check its path.") from None
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"{path} is too large for a {what}: check its path.")
    return text


def read_versioned(path: Path, what: str, version: int) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, what))
    except json.JSONDecodeError as error:
        raise UsageError(
            f"The {what} {path} is not valid JSON ({error.msg}, line {error.lineno}): mend or remove it. "
            "JSON has no comments, and no comma after a last item."
        ) from None
    except RecursionError:
        raise UsageError(f"The {what} {path} is nested too deeply to be read: mend or remove it.") from None
    if not isinstance(data, dict) or not isinstance(data.get("version"), int):
        raise UsageError(f'The {what} {path} should be an object with "version": {version}, a whole number.')
    if data["version"] > version:
        raise UsageError(f"The {what} {path} has format {data['version']}: upgrade ezpz_nb to read it.")
    return data
