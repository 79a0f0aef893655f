"""Gives each script the modules that lie beside it, as a new process would."""

from __future__ import annotations

import contextlib
import importlib
import os
import pkgutil
import sys
import time
from collections.abc import Iterable, Iterator

from ezpz_nb.system import imports

_from_scripts: dict[str, str] = {}  # the folder of each module that a script has imported from beside itself
_modified_at: dict[str, float | None] = {}  # the modification time of each of their files


@contextlib.contextmanager
def of_folder(folder: str) -> Iterator[None]:
    """Make imports in the block find the modules in `folder`, as they are on disk now.

    Modules are imported again only after an edit or for another folder, since some cannot be imported twice.
    """
    importlib.invalidate_caches()
    is_edited = any(_modified(file) != known for file, known in _modified_at.items())
    has_other_folder = any(each != folder for each in _from_scripts.values())
    if is_edited or has_other_folder:
        imports.forget(list(_from_scripts))
        _from_scripts.clear()
        _modified_at.clear()
    loaded = [each.name for each in pkgutil.iter_modules([folder]) if each.name in sys.modules]
    hidden = imports.forget([name for name in loaded if _is_from_elsewhere(name, folder)])
    before = set(sys.modules)
    began = time.time()
    try:
        yield
    finally:
        imports.forget([name for name in hidden if "." not in name])
        _note_imports(sys.modules.keys() - before, folder, began)
        sys.modules.update(hidden)  # for the cells that imported them


def _is_from_elsewhere(name: str, folder: str) -> bool:
    home = imports.folder_of(sys.modules[name])
    is_needed = name in ("__main__", "ezpz_nb", "torch") or imports.is_standard(f"{home}{os.sep}")
    return home is not None and home != folder and not is_needed


def _note_imports(names: Iterable[str], folder: str, began: float) -> None:
    for name in names:
        if "." not in name and name != "ezpz_nb" and imports.folder_of(sys.modules[name]) == folder:
            _from_scripts[name] = folder
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _from_scripts and (file := getattr(module, "__file__", None)):
            modified = _modified(file)
            if modified and modified > began:
                # The script may have imported it before the edit, so it must count as edited next time.
                modified = began
            _modified_at.setdefault(file, modified)


def _modified(file: str) -> float | None:
    with contextlib.suppress(OSError):
        return os.stat(file).st_mtime
    return None
