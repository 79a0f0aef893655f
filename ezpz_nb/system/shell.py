"""Finds IPython's shell without importing IPython."""

from __future__ import annotations

import sys
from typing import Any


def current_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None
