"""An action of the JupyterLab panel, such as a start, and the text that the panel shows for it."""

from __future__ import annotations

import re
import threading
import uuid
from collections.abc import Callable
from typing import Any

from ezpz_nb.protocol.errors import EzpzError, StartError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session.output.target import Bundle, Output, divert_output

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MAX_CHARACTERS = 20_000  # the page gets the whole text with each answer


def _situation(status: ClusterStatus) -> tuple[str, int, bool] | None:
    """Return what identifies these ranks (rank 0's host and process), and whether they are in trouble."""
    if not status.ranks:
        return None
    in_trouble = status.state == "broken" or any(rank.state == "dead" for rank in status.ranks)
    return status.ranks[0].host, status.ranks[0].pid, in_trouble


def _summarize(error: StartError) -> str:
    """Return what happened, the last new line of the indented log or traceback, and the likely cause."""
    first, *rest = str(error).splitlines()
    last_quoted = []
    likely_cause = rest
    for index, line in enumerate(rest):
        if line.startswith("  "):
            likely_cause = rest[index + 1 :]
            if line.strip().lower() not in first.lower():
                last_quoted = [line.strip()]
    return "\n\n".join([first, *last_quoted, *likely_cause])


class PanelTask(Output):
    """One action on a thread of its own, with the text that a cell would have shown for it."""

    def __init__(self, action: str, work: Callable[[], None], status: Callable[[], ClusterStatus]) -> None:
        self.action = action
        self.running = True
        self._id = uuid.uuid4().hex
        self._parts: dict[object, str] = {}  # in order; an updated display stays in its place
        self._failed = False
        self._summary: str | None = None
        self._situation_at_end: tuple[str, int, bool] | None = None
        threading.Thread(target=self._run, args=(work, status), name="ezpz_nb panel", daemon=True).start()

    def write(self, text: str, stream: str = "stdout") -> None:
        self._parts[object()] = text

    def display(self, bundle: Bundle, metadata: Bundle | None = None, display_id: str | None = None) -> None:
        text = bundle.get("text/plain")
        self._parts[display_id or object()] = f"{text}\n" if text else ""

    def update(self, bundle: Bundle, display_id: str, metadata: Bundle | None = None) -> None:
        self.display(bundle, metadata, display_id)

    def outcome(self, status: ClusterStatus) -> dict[str, Any] | None:
        if self._situation_at_end != _situation(status):  # ranks have started, stopped or broken since
            self._parts = {}
        return self.progress()

    def progress(self) -> dict[str, Any] | None:
        text = _COLOURS.sub("", "".join(self._parts.copy().values())).strip()
        if not text:
            return None
        if len(text) > _MAX_CHARACTERS:
            text = f"…{text[-_MAX_CHARACTERS:]}"
        return {"id": self._id, "text": text, "failed": self._failed, "summary": self._summary}

    def _run(self, work: Callable[[], None], status: Callable[[], ClusterStatus]) -> None:
        divert_output(self)
        try:
            work()
        except Exception as error:
            self._failed = True
            if isinstance(error, StartError):
                self._summary = _COLOURS.sub("", _summarize(error))
            self.write(str(error) if isinstance(error, EzpzError) else f"{type(error).__name__}: {error}")
        finally:
            self._situation_at_end = _situation(status())
            self.running = False
