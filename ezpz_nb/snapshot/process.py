"""What a cell can change in its process, apart from variables, that training depends on."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import re
import sys
from importlib.machinery import PathFinder
from typing import Any

import torch

from ezpz_nb.dist import mesh, world
from ezpz_nb.state import hook_ids
from ezpz_nb.system import imports

_CELL_FILE = "<ipython-input-"
_CUDNN_FLAGS = ("benchmark", "deterministic", "enabled", "allow_tf32")


def get_settings() -> dict[str, Any]:
    """Return plain values, which can be written as JSON."""
    sources = {
        file: "".join(linecache.getlines(file))
        for file in list(linecache.cache)
        if file.startswith(_CELL_FILE)
    }
    named = {name for source in sources.values() for name in re.findall(r"\w+(?:\.\w+)+", source)}
    settings = {
        "sources": sources,
        "submodules": sorted(named & sys.modules.keys()),  # `import a.b` binds only `a`
        "path": sys.path,
        "script_modules": _modules_off_the_path(),
        "layout": mesh.describe(),
        "faults": world.count_faults(),
        "hooks": hook_ids.next_id(),
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": [
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ],
    }
    with contextlib.suppress(RuntimeError):  # torch refuses these once its newer switches have been used
        settings["cudnn"] = {name: getattr(torch.backends.cudnn, name) for name in _CUDNN_FLAGS}
        settings["matmul"] = torch.get_float32_matmul_precision()
    return settings


def _modules_off_the_path() -> dict[str, str | None]:
    """Return the folders of the user's modules that are not on `sys.path`, such as those beside a script."""
    path = {os.path.realpath(entry) for entry in sys.path}
    own = {name.partition(".")[0] for name, each in list(sys.modules.items()) if imports.is_users(each)}
    folders = {name: imports.folder_of(sys.modules.get(name)) for name in sorted(own) if "__" not in name}
    return {name: folder for name, folder in folders.items() if folder and folder not in path}


def _import_from(folder: str, name: str) -> None:
    if imports.folder_of(sys.modules.get(name)) != folder and PathFinder.find_spec(name, [folder]):
        imports.forget([name])
        sys.path.insert(0, folder)
        with contextlib.suppress(Exception):  # the restore then names the variables that need it
            importlib.import_module(name)
        sys.path.remove(folder)


def prepare(settings: dict[str, Any]) -> None:
    """Do what unpickling needs. None of it changes how the present variables behave."""
    sys.path += [entry for entry in settings["path"] if entry not in sys.path]
    for name, folder in settings.get("script_modules", {}).items():
        _import_from(folder, name)
    for file, source in settings["sources"].items():
        linecache.cache.setdefault(file, (len(source), None, source.splitlines(keepends=True), file))
    for name in settings["submodules"]:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    hook_ids.reserve(settings["hooks"])


def set_settings(settings: dict[str, Any]) -> None:
    """Collective, if a cell had changed the parallel sizes."""
    if settings["layout"] and mesh.exists():
        shape, backends = settings["layout"]
        mesh.build(mesh.Layout(tuple(shape)), backends, world.timeout())
    world.count_faults(restored=settings["faults"])
    torch.set_default_dtype(getattr(torch, settings["dtype"]))
    enabled, warn_only = settings["deterministic"]
    if enabled or torch.are_deterministic_algorithms_enabled():  # the call is slow: it loads the compiler
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    with contextlib.suppress(RuntimeError, KeyError):
        for name, value in settings["cudnn"].items():
            if getattr(torch.backends.cudnn, name) != value:
                setattr(torch.backends.cudnn, name, value)
        if torch.get_float32_matmul_precision() != settings["matmul"]:
            torch.set_float32_matmul_precision(settings["matmul"])
