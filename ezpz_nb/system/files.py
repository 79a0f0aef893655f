"""Small files, such as those in a cluster's folder, which other processes read while we write."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any

SETTINGS = "settings.json"
ENGINE_CONNECTION = "ipcontroller-engine.json"
CLIENT_CONNECTION = "ipcontroller-client.json"


def open_text(path: str | os.PathLike[str], errors: str = "strict") -> io.TextIOWrapper:
    """Open a file that someone may have saved as UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    file = open(path, "rb")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


def replace_privately(path: Path, text: str) -> None:
    """Write a file that only this user can read, so that a reader sees all of it or none."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_private(path: Path, content: dict[str, Any]) -> None:
    replace_privately(path, json.dumps(content))


def read_if_present(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
