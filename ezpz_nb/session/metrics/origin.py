"""The cell that a dashboard is under, and whether a browser ran it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ezpz_nb.system.shell import current_shell


@dataclass(frozen=True)
class CellOrigin:
    cell: str = ""  # its id in the notebook, if the front end sends it
    has_browser: bool = False


def current_origin() -> CellOrigin:
    kernel = getattr(current_shell(), "kernel", None)
    if kernel is None:
        return CellOrigin()
    request: dict[str, Any] = {}
    if hasattr(kernel, "get_parent"):
        request = kernel.get_parent() or {}
    content = request.get("content", {})
    return CellOrigin(
        cell=str(request.get("metadata", {}).get("cellId") or ""),
        # nbconvert, papermill and nbval do not allow stdin. They would save the widget in the notebook.
        has_browser=bool(content.get("allow_stdin", True)),
    )
