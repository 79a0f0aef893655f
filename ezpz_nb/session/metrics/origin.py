"""The cell that a dashboard is under, and the page that ran it."""

from __future__ import annotations

from dataclasses import dataclass

from ezpz_nb.session.output.target import cell_number
from ezpz_nb.system.shell import current_shell


@dataclass(frozen=True)
class Origin:
    cell: str = ""  # its id in the notebook, where the front end tells it
    number: int | None = None  # in its prompt
    page: str = ""  # the connection that sent it; a reloaded page has another
    has_browser: bool = False


def current_origin() -> Origin:
    kernel = getattr(current_shell(), "kernel", None)
    if kernel is None:
        return Origin()
    request = (kernel.get_parent() if hasattr(kernel, "get_parent") else None) or {}
    content = request.get("content", {})
    return Origin(
        cell=str(request.get("metadata", {}).get("cellId") or ""),
        number=cell_number(),
        page=request.get("header", {}).get("session", ""),
        # nbconvert, papermill and nbval take no input. They would save the plotting library in the notebook.
        has_browser=bool(content.get("allow_stdin", True)),
    )
