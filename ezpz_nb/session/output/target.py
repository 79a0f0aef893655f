"""Where a cell's output goes: to the notebook cell that it belongs to, from any thread, or to a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ezpz_nb.session.output import replay
from ezpz_nb.system.shell import current_shell

Bundle = dict[str, Any]
_diverted: ContextVar[Output | None] = ContextVar("diverted", default=None)


class Output:
    """Plain text, for terminal IPython and scripts."""

    rich = False
    has_limit = True  # to how much of a cell's text it shows

    def write(self, text: str, stream: str = "stdout") -> None:
        file = getattr(sys, stream)
        file.write(text)
        file.flush()

    def display(self, bundle: Bundle, metadata: Bundle | None = None, display_id: str | None = None) -> None:
        if text := bundle.get("text/plain"):
            self.write(f"{text}\n")

    def update(self, bundle: Bundle, display_id: str, metadata: Bundle | None = None) -> None:
        self.display(bundle)

    def clear(self, wait: bool) -> None:
        """Do nothing: what a terminal has shown stays."""


class CellOutput(Output):
    """Sends to the cell that was running when this was made, even if another cell is running now."""

    rich = True

    def __init__(self, kernel: Any, parent: Bundle) -> None:
        self._kernel = kernel
        self._parent = parent
        self._shown: set[str] = set()
        self._cleared: set[str] = set()
        self._flushed = False

    def write(self, text: str, stream: str = "stdout") -> None:
        self._send("stream", {"name": stream, "text": text})

    def display(self, bundle: Bundle, metadata: Bundle | None = None, display_id: str | None = None) -> None:
        if display_id:
            self._shown.add(display_id)
            self._cleared.discard(display_id)
        self._show("display_data", bundle, metadata, display_id)

    def update(self, bundle: Bundle, display_id: str, metadata: Bundle | None = None) -> None:
        if display_id in self._cleared:  # clear_output() removed it, so it has to be displayed again
            self.display(bundle, metadata, display_id)
        else:
            self._show("update_display_data", bundle, metadata, display_id)

    def clear(self, wait: bool) -> None:
        self._cleared |= self._shown
        self._shown = set()
        self._send("clear_output", {"wait": wait})

    def _show(self, kind: str, bundle: Bundle, metadata: Bundle | None, display_id: str | None) -> None:
        transient = {"display_id": display_id} if display_id else {}
        self._send(kind, {"data": bundle, "metadata": metadata or {}, "transient": transient})

    def _send(self, kind: str, content: Bundle) -> None:
        if not self._flushed:  # what the cell printed locally comes first
            self._flushed = True
            sys.stdout.flush()
            sys.stderr.flush()
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, self._parent)


def with_label(label: str, text: str) -> str:
    """Put `label` before the first line, and indent the others to match. Empty text stays empty."""
    if not text:
        return ""
    indent = " " * len(label)
    return label + text.replace("\n", "\n" + indent)


def cell_number() -> int | None:
    """Return the number in the running cell's prompt."""
    shell = current_shell()
    result = shell.displayhook.exec_result if shell else None
    return result.execution_count if result else None


def divert_output(output: Output) -> None:
    """Make `output` the current one for the rest of this thread's life."""
    _diverted.set(output)


@contextlib.contextmanager
def diverted_output(output: Output) -> Iterator[None]:
    token = _diverted.set(output)
    try:
        yield
    finally:
        _diverted.reset(token)


def current_output() -> Output:
    if output := _diverted.get():
        return output
    shell = current_shell()
    kernel = getattr(shell, "kernel", None)
    # Under %%capture or redirect_stdout, the user wants the text where sys.stdout leads.
    if kernel is None or not hasattr(sys.stdout, "pub_thread"):
        return Output()
    request = shell.parent_header
    replay.record(kernel, request, cell_number())
    return CellOutput(kernel, request)


class Notice:
    """A few lines that are replaced as things change. A terminal gets each new text once."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._id: str | None = None
        self._shown_at = float("-inf")
        self.text = ""

    def show(self, text: str, at_most_every: float = 0.0) -> None:
        now = time.monotonic()
        if text == self.text or now - self._shown_at < at_most_every:
            return
        self.text = text
        self._shown_at = now
        if self._id:
            self._output.update({"text/plain": text}, self._id)
        else:
            self._id = uuid.uuid4().hex
            self._output.display({"text/plain": text}, display_id=self._id)
