"""Finds IPython's shell, and the notebook that it serves, without importing IPython."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any


def current_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def this_notebook() -> dict[str, str | None]:
    """Return two ways to recognise this notebook again.

    The kernel's connection file stays the same after a restart or a renaming, and the path after a shutdown.
    """
    shell = current_shell()
    if getattr(shell, "kernel", None) is None:
        return {"path": None, "kernel": None}
    path = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return {"path": path or None, "kernel": getattr(shell.kernel.parent, "connection_file", None)}


def is_same_notebook(one: Mapping[str, str | None], other: Mapping[str, str | None] | None) -> bool:
    """Compare two results of `this_notebook`. Either of the two ways is enough."""
    return any(value and value == (other or {}).get(key) for key, value in one.items())
