"""The cell that a dashboard is under, and the page that ran it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ezpz_nb.session.output.target import cell_number
from ezpz_nb.system.shell import current_shell


@dataclass(frozen=True)
class CellOrigin:
    cell: str = ""  # its id in the notebook, if the front end sends it
    number: int | None = None  # in its prompt
    page: str = ""  # the connection that sent it; a reloaded page has another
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
        number=cell_number(),
        page=request.get("header", {}).get("session", ""),
        # nbconvert, papermill and nbval do not allow stdin. Sent to them, plotly.js would be saved in the
        # notebook.
        has_browser=bool(content.get("allow_stdin", True)),
    )
