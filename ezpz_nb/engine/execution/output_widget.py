"""Makes `with ipywidgets.Output():` capture output on a rank.

In plain Jupyter the page does the capturing, by the id of the cell's message. A rank's output has none.
"""

from __future__ import annotations

import os
import threading
import traceback
from types import ModuleType, TracebackType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import wrapt

# Every change sends all that the widget holds, so it holds only its latest output.
_MAX_OUTPUTS = 500
_MAX_CHARACTERS = 100_000


class _Capture(threading.local):
    """The Output widgets that this thread is inside."""

    def __init__(self) -> None:
        self.widgets: list[Any] = []


_capturing = _Capture()
_clear_at_next_output: WeakSet[Any] = WeakSet()
_widgets_by_display: WeakValueDictionary[str, Any] = WeakValueDictionary()


def capture_in_output_widgets() -> None:
    wrapt.register_post_import_hook(_patch, "ipywidgets.widgets.widget_output")
    # A forked worker has no connection to the page.
    os.register_at_fork(after_in_child=lambda: _capturing.widgets.clear())


def take_text(stream: str, text: str) -> bool:
    """Give the text to the capturing widget. Return whether there is one."""
    if not _capturing.widgets:
        return False
    widget = _capturing.widgets[-1]
    outputs = _current_outputs(widget)
    if outputs and outputs[-1].get("name") == stream:
        text = outputs.pop()["text"] + text
    if len(text) > _MAX_CHARACTERS:
        text = "(earlier text is left out)\n" + text[-_MAX_CHARACTERS // 2 :]
    _add(widget, outputs, {"output_type": "stream", "name": stream, "text": text})
    return True


def take_display(data: dict[str, Any], metadata: dict[str, Any], name: str | None, update: bool) -> bool:
    """Give a display with the id `name` to the widget that it belongs in. Return whether there is one."""
    new = {"output_type": "display_data", "data": data, "metadata": metadata, "transient": {"id": name}}
    if update:
        widget = _widgets_by_display.get(name or "")
        if not widget:
            return False
        widget.outputs = [new if old.get("transient") == {"id": name} else old for old in widget.outputs]
        return True
    if not _capturing.widgets:
        return False
    widget = _capturing.widgets[-1]
    _add(widget, _current_outputs(widget), new)
    if name:
        _widgets_by_display[name] = widget
    return True


def take_clear(wait: bool) -> bool:
    """Clear the capturing widget. Return whether there is one."""
    if not _capturing.widgets:
        return False
    widget = _capturing.widgets[-1]
    if wait:
        _clear_at_next_output.add(widget)
    else:
        widget.outputs = ()
    return True


def _current_outputs(widget: Any) -> list[dict[str, Any]]:
    outputs = [] if widget in _clear_at_next_output else list(widget.outputs)
    _clear_at_next_output.discard(widget)
    return outputs


def _add(widget: Any, outputs: list[dict[str, Any]], new: dict[str, Any]) -> None:
    widget.outputs = (*outputs, new)[-_MAX_OUTPUTS:]


def _enter(widget: Any) -> None:
    _capturing.widgets.append(widget)


def _exit(widget: Any, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
    # Only a side thread's error is shown in the widget and swallowed. The main thread's must fail the cell,
    # or the other ranks would go on without this one.
    shown = isinstance(error, Exception) and threading.current_thread() is not threading.main_thread()
    if shown:
        take_text("stderr", "".join(traceback.format_exception(kind, error, trace)))
    _capturing.widgets.pop()
    return shown


def _describe(widget: Any) -> str:
    texts = (each.get("text") or each.get("data", {}).get("text/plain", "") for each in widget.outputs)
    return "\n".join(text.rstrip("\n") for text in texts) or "Output()"


def _patch(module: ModuleType) -> None:
    module.Output.__enter__ = _enter
    module.Output.__exit__ = _exit
    module.Output.__repr__ = _describe
