"""Tells a JupyterLab user, once, why there is no panel."""

from __future__ import annotations

import threading
import time
import uuid
from typing import Any

from ezpz_nb.session.output.target import Output, current_output

_ANSWER_SECONDS = 1.0  # less than a start takes, so the message comes under the set-up cell
_TEXT = (
    "This page has no Ranks panel: ezpz_nb's JupyterLab extension is missing, disabled or out of date there. "
    "Install this ezpz_nb in the environment of the Jupyter server too, and reload the page. "
    "Every magic works without it."
)


class MissingPanelNotice:
    """The extension asks a question as soon as ezpz_nb is loaded, so silence means that it is not there."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._due = time.monotonic() + _ANSWER_SECONDS
        self._lock = threading.Lock()
        self._settled = False
        self._shown_in: Output | None = None
        self._id = uuid.uuid4().hex

    def show_if_due(self, *_: object) -> None:
        # JupyterLab's notebooks send this with each cell. VS Code, nbconvert and consoles do not.
        is_jupyterlab = "deletedCells" in self._kernel.get_parent("shell").get("metadata", {})
        with self._lock:
            if self._settled or not is_jupyterlab or time.monotonic() < self._due:
                return
            output = current_output()
            if output.rich:  # not under %%capture
                self._settled = True
                self._shown_in = output
                output.display({"text/plain": _TEXT}, display_id=self._id)

    def withdraw(self) -> None:
        """Called when the extension asks. If it was only slow, the message is removed."""
        with self._lock:
            output = self._shown_in
            self._shown_in = None
            self._settled = True
        if output:
            output.update({}, self._id)
