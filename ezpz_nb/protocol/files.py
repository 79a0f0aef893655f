"""The small JSON files in a cluster's folder, which other processes read while we write."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

SETTINGS = "settings.json"
ENGINE_CONNECTION = "ipcontroller-engine.json"
CLIENT_CONNECTION = "ipcontroller-client.json"


def write_private(path: Path, content: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(content, file)
    os.replace(draft, path)


def read_if_present(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
