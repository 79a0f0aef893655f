"""Small files, such as those in a cluster's folder, which other processes read while we write."""

from __future__ import annotations

import ctypes
import io
import json
import os
from pathlib import Path
from typing import Any

from ezpz_nb.protocol.errors import UsageError

SETTINGS = "settings.json"
RECORD = "cluster.json"
ENGINE_CONNECTION = "ipcontroller-engine.json"
CLIENT_CONNECTION = "ipcontroller-client.json"
# This byte follows each cell's text in a rank's standard output and error. It never occurs in UTF-8.
END_OF_CELL = b"\xfa"

_FALLOC_FL_KEEP_SIZE = 1
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)  # only Linux has it


def working_dir() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise UsageError(
            "The working directory has been deleted: move to one that exists, with %cd or os.chdir."
        ) from None


def absolute(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path if path.is_absolute() else working_dir() / path


def reserve(descriptor: int, size: int) -> None:
    """Let a file grow to `size` even after its disk has filled up, if the file system can promise that."""
    if _fallocate:
        _fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def open_text(path: str | os.PathLike[str], errors: str = "strict") -> io.TextIOWrapper:
    """Open a file that someone may have saved as UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    file = open(path, "rb")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


def create_private(path: Path) -> io.BufferedWriter:
    """Open a new file that only this user can read."""
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def replace_privately(path: Path, text: str) -> None:
    """Write a file that only this user can read, so that a reader sees all of it or none."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with create_private(draft) as file:
            file.write(os.fsencode(text))  # a job's script holds paths, which need not be UTF-8
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_private(path: Path, content: dict[str, Any]) -> None:
    replace_privately(path, json.dumps(content))


def read_settings(folder: str | Path) -> dict[str, Any]:
    """Return the settings that the kernel wrote into a launch's folder."""
    return json.loads(Path(folder, SETTINGS).read_text())


def has_record(folder: str | Path) -> bool:
    """Whether a launch is up, and nobody has decided to end it. NFS answers a listing from its server."""
    try:
        return RECORD in os.listdir(folder)
    except OSError:
        return False


def read_if_present(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
