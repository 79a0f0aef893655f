"""How to run the package's own programs: with this Python, and this copy of the package."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import psutil

import ezpz_nb
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.system.state_dir import writing_in

_PACKAGE_PARENT = Path(ezpz_nb.__file__).parents[1]
# Starts a program, with all its output on standard error, and prints its pid. `subprocess` would be slower.
_START_AND_EXIT = """
import os, sys
print(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)]))
"""


def command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"ezpz_nb.{module}", *map(str, arguments)]


def variables(python_path: str | None = None) -> dict[str, str]:
    """Return the variables that a program needs, besides this process's own, to import this package."""
    if python_path is None:
        python_path = os.environ.get("PYTHONPATH", "")
    paths = [path for path in python_path.split(os.pathsep) if path]
    if _PACKAGE_PARENT.name in ("site-packages", "dist-packages") or str(_PACKAGE_PARENT) in paths:
        return {}
    return {"PYTHONPATH": os.pathsep.join([*paths, str(_PACKAGE_PARENT)])}  # a checkout on sys.path


def environment() -> dict[str, str]:
    return {**os.environ, **variables()}


def start_detached(argv: list[str], log: Path) -> psutil.Process:
    """Start a program that is neither in this process's group nor its descendant.

    To interrupt or end a kernel, Jupyter signals its group, and VS Code each of its descendants.
    So another process starts the program, and then exits.
    """
    with writing_in(log.parent):
        log_file = log.open("ab")
    with log_file:
        starter = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START_AND_EXIT, *argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log_file,
            env=environment(),
            start_new_session=True,
        )
    with starter:
        assert starter.stdout
        try:
            return psutil.Process(int(starter.stdout.readline()))
        except (ValueError, psutil.Error):
            raise StartError(f"{argv[2]} did not start: see {log}.") from None
