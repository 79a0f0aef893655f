"""How to run the package's own programs: with this Python, and this copy of the package."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import ezpz_nb

_PACKAGE_PARENT = Path(ezpz_nb.__file__).parents[1]


def command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"ezpz_nb.{module}", *map(str, arguments)]


def variables() -> dict[str, str]:
    """Those that the programs need, over this process's own."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if _PACKAGE_PARENT.name in ("site-packages", "dist-packages") or str(_PACKAGE_PARENT) in paths:
        return {}
    return {"PYTHONPATH": os.pathsep.join([*paths, str(_PACKAGE_PARENT)])}  # a checkout on sys.path


def environment() -> dict[str, str]:
    return {**os.environ, **variables()}
