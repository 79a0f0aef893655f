"""Makes `with ipywidgets.Output():` capture on a rank. In Jupyter the page does it, by the cell's message."""

from __future__ import annotations

import os
import threading
import traceback
from types import ModuleType, TracebackType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import wrapt

# Every change sends all that the widget holds, so it keeps only its end.
_MAX_OUTPUTS = 500
_MAX_CHARACTERS = 100_000


class _Capture(threading.local):
    """The Output widgets that this thread is inside."""

    def __init__(self) -> None:
        self.widgets: list[Any] = []


_inside = _Capture()
_clear_first: WeakSet[Any] = WeakSet()
_holders: WeakValueDictionary[str, Any] = WeakValueDictionary()  # by display id


def capture_in_output_widgets() -> None:
    wrapt.register_post_import_hook(_patch, "ipywidgets.widgets.widget_output")
    os.register_at_fork(after_in_child=lambda: _inside.widgets.clear())  # a worker has no way to the page


def take_text(stream: str, text: str) -> bool:
    """Like the two below, say whether a widget took it."""
    if not _inside.widgets:
        return False
    outputs = _held(widget := _inside.widgets[-1])
    if outputs and outputs[-1].get("name") == stream:
        text = outputs.pop()["text"] + text
    if len(text) > _MAX_CHARACTERS:
        text = "(earlier text is left out)\n" + text[-_MAX_CHARACTERS // 2 :]
    _add(widget, outputs, {"output_type": "stream", "name": stream, "text": text})
    return True


def take_display(data: dict[str, Any], metadata: dict[str, Any], name: str | None, update: bool) -> bool:
    new = {"output_type": "display_data", "data": data, "metadata": metadata, "transient": {"id": name}}
    if update:
        if widget := _holders.get(name or ""):
            widget.outputs = [new if old.get("transient") == {"id": name} else old for old in widget.outputs]
        return bool(widget)
    if _inside.widgets:
        _add(widget := _inside.widgets[-1], _held(widget), new)
        if name:
            _holders[name] = widget
    return bool(_inside.widgets)


def take_clear(wait: bool) -> bool:
    if _inside.widgets and wait:
        _clear_first.add(_inside.widgets[-1])
    elif _inside.widgets:
        _inside.widgets[-1].outputs = ()
    return bool(_inside.widgets)


def _held(widget: Any) -> list[dict[str, Any]]:
    outputs = [] if widget in _clear_first else list(widget.outputs)
    _clear_first.discard(widget)
    return outputs


def _add(widget: Any, outputs: list[dict[str, Any]], new: dict[str, Any]) -> None:
    widget.outputs = (*outputs, new)[-_MAX_OUTPUTS:]


def _enter(widget: Any) -> None:
    _inside.widgets.append(widget)


def _exit(widget: Any, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
    # A cell's error must fail the cell, or the other ranks would go on without this one.
    shown = isinstance(error, Exception) and threading.current_thread() is not threading.main_thread()
    if shown:
        take_text("stderr", "".join(traceback.format_exception(kind, error, trace)))
    _inside.widgets.pop()
    return shown


def _describe(widget: Any) -> str:
    texts = (each.get("text") or each.get("data", {}).get("text/plain", "") for each in widget.outputs)
    return "\n".join(text.rstrip("\n") for text in texts) or "Output()"


def _patch(module: ModuleType) -> None:
    module.Output.__enter__, module.Output.__exit__, module.Output.__repr__ = _enter, _exit, _describe
