"""Copies the notebook's working directory, sys.path, environment and %autoreload to this rank.

Only what has changed in the notebook since the last cell is copied, so the rank's own changes stay.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ezpz_nb.protocol.requests import Run


def _has_working_dir() -> bool:
    try:
        return bool(os.getcwd())
    except OSError:
        return False


class NotebookSettings:
    def __init__(self, shell: Any, path: list[str]) -> None:
        """`path` is the notebook's `sys.path` at the start."""
        self._shell = shell
        self._cwd = os.getcwd()
        self._path = path
        self._environment: dict[str, str | None] = {}
        self._autoreload: dict[str, Any] | None = None

    def follow(self, request: Run) -> None:
        self._follow_folder(request.cwd)
        self._follow_path(request.path)
        self._follow_environment(request.environment)
        if request.autoreload is not None and request.autoreload != self._autoreload:
            self._follow_autoreload(request.autoreload)
            self._autoreload = request.autoreload

    def _follow_path(self, path: list[str]) -> None:
        if path != self._path:
            own = [entry for entry in sys.path if entry not in self._path and entry not in path]
            sys.path[:] = own + path
            self._path = path

    def _follow_environment(self, environment: dict[str, str | None]) -> None:
        for name, value in environment.items() - self._environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._environment = environment

    def _follow_folder(self, cwd: str) -> None:
        # A folder that was deleted and created again has the same path, but needs a new chdir().
        if cwd != self._cwd or not _has_working_dir():
            self._cwd = cwd
            try:
                os.chdir(cwd)
            except OSError as error:
                here = os.getcwd() if _has_working_dir() else "a deleted folder"
                print(f"Staying in {here}: {error}", file=sys.stderr)

    def _follow_autoreload(self, settings: dict[str, Any]) -> None:
        if not settings["enabled"] and self._autoreload is None:
            return
        self._shell.extension_manager.load_extension("autoreload")
        reloader = self._shell.magics_manager.registry["AutoreloadMagics"]._reloader
        vars(reloader).update(settings)
        # An upgrade must not change the engine under a running rank.
        ours = [name for name in sys.modules if name.partition(".")[0] == "ezpz_nb"]
        reloader.skip_modules = dict.fromkeys([*settings["skip_modules"], *ours], True)
