"""How to run the package's own programs: with this Python, and this copy of the package."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import IO

import psutil

import ezpz_nb
from ezpz_nb.protocol.errors import StartError

_PACKAGE_PARENT = Path(ezpz_nb.__file__).parents[1]
_GO_BETWEEN = (
    "import subprocess, sys; print(subprocess.Popen(sys.argv[1:], stdout=2, start_new_session=True).pid)"
)


def command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"ezpz_nb.{module}", *map(str, arguments)]


def variables(python_path: str | None = None) -> dict[str, str]:
    """Those that the programs need, over this process's own."""
    python_path = os.environ.get("PYTHONPATH", "") if python_path is None else python_path
    paths = [path for path in python_path.split(os.pathsep) if path]
    if _PACKAGE_PARENT.name in ("site-packages", "dist-packages") or str(_PACKAGE_PARENT) in paths:
        return {}
    return {"PYTHONPATH": os.pathsep.join([*paths, str(_PACKAGE_PARENT)])}  # a checkout on sys.path


def environment() -> dict[str, str]:
    return {**os.environ, **variables()}


def start_detached(argv: list[str], log: IO[bytes]) -> tuple[psutil.Process, IO[bytes]]:
    """Return the process and its standard input. It is neither in this one's group nor its descendant.

    To interrupt or end a kernel, Jupyter signals its group, and VS Code each of its descendants.
    """
    go_between = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _GO_BETWEEN, *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env=environment(),
        start_new_session=True,
    )
    assert go_between.stdin and go_between.stdout
    try:
        with go_between.stdout as answer:
            return psutil.Process(int(answer.readline())), go_between.stdin
    except BaseException as error:
        go_between.stdin.close()
        if isinstance(error, (ValueError, psutil.Error)):
            raise StartError(f"{argv[2]} did not start: see {log.name}.") from None
        raise
    finally:
        go_between.wait()
