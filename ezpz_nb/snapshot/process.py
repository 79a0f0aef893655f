"""What a cell can change in its process, apart from variables, that training depends on."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import re
import sys
import threading
from importlib.machinery import PathFinder
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import switches
from ezpz_nb.dist import mesh, world
from ezpz_nb.dist.devices import own_device
from ezpz_nb.state import hook_ids, rebuilding
from ezpz_nb.system import imports

_CELL_FILE = "<ipython-input-"


def get_settings() -> dict[str, Any]:
    """Return plain values, which can be written as JSON."""
    sources = {
        file: "".join(linecache.getlines(file))
        for file in list(linecache.cache)
        if file.startswith(_CELL_FILE)
    }
    named = {name for source in sources.values() for name in re.findall(r"\w+(?:\.\w+)+", source)}
    return {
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
        "switches": switches.read_all(),
        "default_device": _default_device_type(),
        "frameworks": frameworks.get_settings(),
    }


def _default_device_type() -> str | None:
    """Each thread has its own, so it is not known while a stuck rank is saved on a side thread."""
    return torch.empty(0).device.type if threading.current_thread() is threading.main_thread() else None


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
    rebuilding.at_commit.clear()  # what a restore that was refused has left


def set_shared_state() -> None:
    """Give frameworks the state of the whole process that came with the objects loaded since `prepare`."""
    while rebuilding.at_commit:
        rebuilding.at_commit.pop(0)()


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
    switches.write_all(settings.get("switches") or _switches_of_earlier_releases(settings))
    set_shared_state()
    frameworks.set_settings(settings.get("frameworks", {}))
    _set_default_device(settings.get("default_device"))


def _switches_of_earlier_releases(settings: dict[str, Any]) -> dict[str, Any]:
    values = {f"cudnn.{name}": value for name, value in settings.get("cudnn", {}).items()}
    return {**values, "matmul_precision": settings["matmul"]} if "matmul" in settings else values


def _set_default_device(kind: str | None) -> None:
    if kind is None:
        return
    device = torch.device(kind) if kind in ("cpu", "meta") else own_device()
    if torch.empty(0).device != device:
        torch.set_default_device(None if device.type == "cpu" else device)  # any other slows each call
