"""Where modules come from, and control over when they are imported."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Collection
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_library(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) or bool(INSTALLED.search(file))


def is_standard(file: str) -> bool:
    return is_library(file) and not INSTALLED.search(file)


def is_users(module: object) -> bool:
    """Whether a module is a notebook's or a project's own, and not one that was installed."""
    if not issubclass(type(module), ModuleType):
        return False
    name = vars(module).get("__name__", "")
    file = vars(module).get("__file__")
    if name == "__main__":
        return True
    return type(file) is str and not is_library(file) and not name.startswith("ezpz_nb")


def folder_of(module: object) -> str | None:
    """Return the entry of `sys.path` in which a top-level module was found."""
    if not issubclass(type(module), ModuleType):
        return None
    package_folders = vars(module).get("__path__") or ()
    place = next(iter(package_folders), None) or vars(module).get("__file__")
    return os.path.realpath(os.path.dirname(place)) if type(place) is str else None


def forget(packages: Collection[str]) -> dict[str, ModuleType]:
    """Take these and their submodules out of `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def defer(name: str) -> None:
    """Let the package's modules be imported alone. Its `__init__` runs when one of its own names is used."""
    if name in sys.modules:
        return
    spec = find_spec(name)
    if not spec or not spec.loader:
        return
    loader = spec.loader
    package = module_from_spec(spec)
    sys.modules[name] = package

    def load(attribute: str) -> Any:
        if attribute.isidentifier() and find_spec(f"{name}.{attribute}"):
            return import_module(f"{name}.{attribute}")
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, attribute)

    package.__getattr__ = load  # type: ignore[method-assign]
