"""The one widget of a kernel. It has no view: it only carries plotly.js and the charts' points to the page.

A widget that is never an output cannot come back as "model not found".
"""

from __future__ import annotations

import gzip
import threading
import zlib
from collections.abc import Callable
from importlib import resources, util
from pathlib import Path
from typing import Any

from ezpz_nb.session.output.busy_comms import answer_early
from ezpz_nb.system.shell import current_shell

_SLOTS = 16  # a reloaded page gets this many of the latest dashboards back as live charts
_SCRIPTS = ("dashboard.saving.js", "dashboard.js")  # joined into one module
_lock = threading.Lock()
_widget: Any = None
_failed = False
_slot_of: dict[str, int] = {}
_pictures: dict[str, dict[str, str]] = {}  # the latest of each dashboard that has a slot
_page_has_loaded = False
_on_page_load: list[Callable[[], None]] = []


def send(identity: str, state: str, write: Callable[[str, str], None]) -> bool:
    """Send a dashboard's state to the page. Returns False if the widget cannot be made."""
    global _widget, _failed
    with _lock:
        if _failed:
            return False
        if _widget is None or _widget.comm is None:
            is_first = _widget is None
            try:
                _widget = _make_widget()
            except (ImportError, OSError) as error:
                _failed = True
                write(f"Charts are static pictures, because the live ones did not load: {error}\n", "stderr")
                return False
            _widget.on_msg(_on_page_message)
            if is_first:
                answer_early(getattr(current_shell(), "kernel", None), _is_ours)
        if identity not in _slot_of:
            _slot_of[identity] = _take_slot()
        setattr(_widget, f"slot{_slot_of[identity]}", state)
        return True


def _take_slot() -> int:
    """An unused slot, or else that of the oldest dashboard."""
    if len(_slot_of) < _SLOTS:
        return len(_slot_of)
    oldest = next(iter(_slot_of))
    return _slot_of.pop(oldest)


def remember_picture(identity: str, bundle: dict[str, str]) -> None:
    """Store a picture for a page that is reloaded, and so misses the updates of a cell's output."""
    with _lock:
        _pictures[identity] = bundle
        for old in _pictures.keys() - _slot_of.keys() - {identity}:
            del _pictures[old]


def is_waiting_for_page(on_load: Callable[[], None]) -> bool:
    """Whether no page has loaded the widget yet. If so, `on_load` is called once one has."""
    with _lock:
        if not _page_has_loaded and on_load not in _on_page_load:
            del _on_page_load[:-_SLOTS]
            _on_page_load.append(on_load)
        return not (_page_has_loaded or _failed)


def _is_ours(comm_id: str) -> bool:
    return bool(comm_id == getattr(_widget.comm, "comm_id", None))


def _on_page_message(widget: Any, content: Any, buffers: Any) -> None:
    """A page has loaded the widget, and names the dashboards whose pictures it lacks."""
    global _page_has_loaded
    with _lock:
        _page_has_loaded = True
        callbacks = list(_on_page_load)
        _on_page_load.clear()
        pictures = {name: _pictures[name] for name in content.get("pictures", ()) if name in _pictures}
        if pictures:
            widget.send({"pictures": pictures})
    for callback in callbacks:
        callback()


def run_id(path: object) -> str:
    """The id by which the page knows a run. It stays the same when the run is renamed."""
    return f"{zlib.crc32(ascii(str(path)).encode()):08x}"


def rename(path: Path, name: str) -> None:
    with _lock:
        if _widget is not None:
            _widget.names = {**_widget.names, run_id(path): name}


def _plotly_source() -> bytes:
    spec = util.find_spec("plotly")  # reading its file spares the kernel the import
    if spec is not None and spec.origin:
        path = Path(spec.origin).parent / "package_data" / "plotly.min.js"
        if path.is_file():
            return path.read_bytes()
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs()).encode()


def _make_widget() -> Any:
    import anywidget
    import traitlets

    from ezpz_nb.views.text import COLOURS

    assets = resources.files("ezpz_nb.views")
    fields = {
        "_esm": "\n".join((assets / name).read_text(encoding="utf-8") for name in _SCRIPTS),
        "sheet": traitlets.Unicode((assets / "dashboard.css").read_text(encoding="utf-8")).tag(sync=True),
        "colours": traitlets.Tuple(default_value=COLOURS).tag(sync=True),
        "library": traitlets.Bytes(gzip.compress(_plotly_source(), compresslevel=1)).tag(sync=True),
        "names": traitlets.Dict().tag(sync=True),
        "slots": traitlets.Int(_SLOTS).tag(sync=True),
        **{f"slot{slot}": traitlets.Unicode().tag(sync=True) for slot in range(_SLOTS)},
    }
    return type("DashboardFeed", (anywidget.AnyWidget,), {"__module__": __name__, **fields})()
