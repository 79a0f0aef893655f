"""The one widget of a kernel. It has no view: it carries the charts' points and missed outputs to the page.

A widget that is never an output cannot come back as "model not found". All that is large travels in messages,
and not in the widget's state, because a reloaded page waits only a moment for the state of all widgets.
"""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from ezpz_nb.session.output import replay
from ezpz_nb.session.output.busy_comms import answer_early
from ezpz_nb.system.shell import current_shell
from ezpz_nb.views import plotly_library

_KEPT_STATES = 16  # a reloaded page gets this many of the latest dashboards back as live charts
_SCRIPTS = ("plotly_library.js", "replay.js", "dashboard.js")  # joined into one module
_SAVING_SECONDS = 2.0  # an output from this long before a notebook's file was written may be missing in it
_lock = threading.Lock()
_widget: Any = None
_failed = False
_states: dict[str, str] = {}  # by dashboard, the latest last
_page_has_loaded = False
_on_page_load: list[Callable[[], None]] = []


def open_in_jupyterlab(shell: Any) -> None:
    """Make the widget before JupyterLab's first cell, so that a cell with no chart survives a reload too."""

    def open_widget(*_: object) -> None:
        if replay.is_from_jupyterlab(shell.parent_header):
            with _lock, contextlib.suppress(ImportError, OSError):  # the first chart reports it
                _open()

    replay.listen(shell.kernel.session)
    open_widget()
    shell.events.register("pre_run_cell", open_widget)


def send(identity: str, state: str, write: Callable[[str, str], None]) -> bool:
    """Send a dashboard's state to the page. Returns False if the widget cannot be made."""
    global _failed
    with _lock:
        if _failed:
            return False
        try:
            _open()
            if not _states and not _answers_during_a_cell():
                _widget.library = plotly_library.compressed()
        except (ImportError, OSError) as error:
            _failed = True
            write(f"Charts are static pictures, because the live ones did not load: {error}\n", "stderr")
            return False
        _states.pop(identity, None)
        _states[identity] = state
        if len(_states) > _KEPT_STATES:
            del _states[next(iter(_states))]
        _widget.send({"dashboard": state})
        return True


def is_waiting_for_page(on_load: Callable[[], None]) -> bool:
    """Whether no page has loaded the widget yet. If so, `on_load` is called once one has."""
    with _lock:
        if not _page_has_loaded and on_load not in _on_page_load:
            del _on_page_load[:-_KEPT_STATES]
            _on_page_load.append(on_load)
        return not (_page_has_loaded or _failed)


def run_id(path: object) -> str:
    """The id by which the page knows a run. It stays the same when the run is renamed."""
    return f"{zlib.crc32(ascii(str(path)).encode()):08x}"


def rename(path: Path, name: str) -> None:
    with _lock:
        if _widget is not None:
            _widget.names = {**_widget.names, run_id(path): name}


def _open() -> None:
    global _widget
    if _widget is not None and _widget.comm is not None:
        return
    _widget = _make_widget()
    _widget.on_msg(_answer)
    answer_early(current_shell().kernel, _is_ours)


def _answers_during_a_cell() -> bool:
    """Before ipykernel 7, a page that asked for plotly.js would get it only when the cell had ended."""
    return getattr(current_shell().kernel, "shell_channel_thread", None) is not None


def _is_ours(comm_id: str) -> bool:
    return bool(comm_id == getattr(_widget.comm, "comm_id", None))


def _answer(widget: Any, question: dict[str, Any], buffers: Any) -> None:
    """Answer a question of the page's scripts."""
    topic = question["topic"]
    if topic == "dashboards":
        _send_dashboards(widget)
    elif topic == "library":
        widget.send({"library": True}, [plotly_library.compressed()])
    elif topic == "execution":
        _send_executions(widget, lambda execution: execution.id == question["request"])
    elif topic == "unsaved":
        since = question["savedAt"] - _SAVING_SECONDS
        _send_executions(
            widget, lambda each: each.page != question["page"] and (each.running or each.changed_at > since)
        )


def _send_dashboards(widget: Any) -> None:
    """A page has loaded the widget."""
    global _page_has_loaded
    with _lock:
        _page_has_loaded = True
        callbacks = list(_on_page_load)
        _on_page_load.clear()
        for state in reversed(_states.values()):  # one that is still running comes first
            widget.send({"dashboard": state})
    for callback in callbacks:
        callback()


def _send_executions(widget: Any, is_wanted: Callable[[replay.Execution], bool]) -> None:
    with replay.executions() as executions:
        for execution in filter(is_wanted, reversed(executions)):
            widget.send({"execution": execution.describe()})


def _make_widget() -> Any:
    import anywidget
    import traitlets

    from ezpz_nb.views.text import COLOURS

    assets = resources.files("ezpz_nb.views")
    fields = {
        "_esm": "\n".join((assets / name).read_text(encoding="utf-8") for name in _SCRIPTS),
        "sheet": traitlets.Unicode((assets / "dashboard.css").read_text(encoding="utf-8")).tag(sync=True),
        "colours": traitlets.Tuple(default_value=COLOURS).tag(sync=True),
        "library": traitlets.Bytes(None, allow_none=True).tag(sync=True),
        "names": traitlets.Dict().tag(sync=True),
    }
    return type("DashboardFeed", (anywidget.AnyWidget,), {"__module__": __name__, **fields})()
