"""Connects a rank's widgets to the kernel.

Rank 0's widgets exchange messages with the page. Every rank sends the text form of those that it displays.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import comm
from comm.base_comm import BaseComm

from ezpz_nb.engine.execution.jsonable import jsonable
from ezpz_nb.engine.execution.output_widget import capture_in_output_widgets
from ezpz_nb.protocol.events import Event, WidgetMessage, WidgetText, pack_buffers, unpack_buffers
from ezpz_nb.protocol.requests import TellWidget

_SEND_SECONDS = 0.1
_MAX_TEXT = 2000
_REFERENCE = "IPY_MODEL_"


class _Comm(BaseComm):
    def __init__(self, widgets: RankWidgets, *arguments: Any, **options: Any) -> None:
        self.callback: Any = None
        self.containers: set[str] = set()  # the widgets that refer to this one
        self._widgets = widgets
        super().__init__(*arguments, **options)

    @property
    def widget(self) -> Any:
        """The widget that owns this comm. It has registered one of its methods as the callback."""
        return getattr(self.callback, "__self__", None)

    def on_msg(self, callback: Any) -> None:
        self.callback = callback

    def publish_msg(
        self, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any
    ) -> None:
        if self.target_name == "jupyter.widget":
            self._widgets.publish(self, msg_type, data or {}, buffers or ())

    def __reduce__(self) -> NoReturn:
        raise TypeError("a widget cannot leave the process that made it")


class RankWidgets:
    def __init__(self, rank: int, send: Callable[..., None]) -> None:
        self.live = rank == 0  # whether the page shows this rank's widgets
        self._send = send
        self._comms: dict[str, _Comm] = {}
        self._texts: dict[str, str] = {}  # the text form of each widget that has been displayed
        # The events to send. An update replaces an earlier one with its key; other events have unique keys.
        self._waiting: dict[Hashable, Event] = {}
        self._changed: set[str] = set()
        self._batch = 0  # rises with each other kind of message, so that no update is merged across one
        self._lock = threading.RLock()
        self._sending = threading.RLock()
        self._has_changes = threading.Event()
        self._from_page: queue.SimpleQueue[TellWidget] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_often, name="widgets", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="widget callbacks", daemon=True)
        self._pid = os.getpid()

    def install(self, shell: Any) -> None:
        comm.create_comm = lambda *arguments, **options: _Comm(self, *arguments, **options)
        shell.display_pub.widgets = self
        capture_in_output_widgets()
        fail_cell = shell.showtraceback

        def show_traceback(*arguments: Any, **options: Any) -> None:
            if threading.current_thread() is self._listener:  # a callback's error is not the running cell's
                traceback.print_exc()
            else:
                fail_cell(*arguments, **options)

        shell.showtraceback = show_traceback

    def publish(self, source: _Comm, kind: str, data: dict[str, Any], buffers: Sequence[Any]) -> None:
        if os.getpid() != self._pid:  # a forked worker has no connection
            return
        model = source.comm_id
        state = data.get("state") or {}
        with self._lock:
            if self._sender.ident is None:
                self._sender.start()
                self._listener.start()
            if kind == "comm_open":
                self._comms[model] = source
            for reference in _references(list(state.values())):
                if child := self._comms.get(reference):
                    child.containers.add(model)
            self._note_change(model)
            if self.live and data.get("method") != "echo_update":  # the kernel has echoed already
                self._queue(WidgetMessage(model, kind, jsonable(data), pack_buffers(buffers)))
            if kind == "comm_close":
                self._comms.pop(model, None)
                if self._texts.pop(model, None) is not None:
                    self._waiting[object()] = WidgetText(model, None)
        self._has_changes.set()

    def follow(self, model: str, text: str) -> str | None:
        """Send a displayed widget's text, now and at each change. Return its class name; None if unknown."""
        if os.getpid() != self._pid or (source := self._comms.get(model)) is None:
            return None
        with self._sending:
            text = _describe(source) or text
            self._texts[model] = text
            with self._lock:
                self._waiting[object()] = WidgetText(model, text)
            self.flush()
        return type(source.widget).__name__

    def flush(self) -> None:
        with self._sending:
            with self._lock:
                events = list(self._waiting.values())
                changed = self._changed
                self._waiting = {}
                self._changed = set()
            for model in changed.intersection(list(self._texts)):
                source = self._comms.get(model)
                text = _describe(source) if source else None
                with self._lock:
                    if text and model in self._texts and self._texts[model] != text:
                        self._texts[model] = text
                        events.append(WidgetText(model, text))
            if events:
                self._send(*events)

    def receive(self, request: TellWidget) -> None:
        self._from_page.put(request)

    def _queue(self, message: WidgetMessage) -> None:
        data = message.data
        key: Hashable = object()
        buffer_names = [path[0] for path in data.get("buffer_paths", ())]
        names = frozenset(data.get("state") or ()).union(buffer_names)
        # Some widgets, such as plotly's, send commands by setting a private trait and resetting it.
        if data.get("method") == "update" and not any(name.startswith("_") for name in names):
            key = (message.model, names, self._batch)
            self._waiting.pop(key, None)
        else:
            self._batch += 1
        self._waiting[key] = message

    def _note_change(self, model: str) -> None:
        self._changed.add(model)
        if source := self._comms.get(model):
            for container in source.containers:
                if container not in self._changed:
                    self._note_change(container)

    def _send_often(self) -> None:
        while self._has_changes.wait():
            time.sleep(_SEND_SECONDS)
            self._has_changes.clear()
            self.flush()

    def _listen(self) -> None:
        """Run the widgets' callbacks on this thread, so that they work during a cell and never delay one."""
        while request := self._from_page.get():
            if (target := self._comms.get(request.model)) and target.callback:
                content = {"comm_id": request.model, "data": request.data}
                try:
                    target.callback({"content": content, "buffers": unpack_buffers(request.buffers)})
                except BaseException:
                    traceback.print_exc()
                with self._lock:
                    self._note_change(request.model)
                self._has_changes.set()


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(_REFERENCE):
        yield value[len(_REFERENCE) :]
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _references(item)


def _describe(source: _Comm) -> str | None:
    widget = source.widget
    with contextlib.suppress(Exception):  # it may be half built, or closed meanwhile
        if hasattr(widget, "model_id"):
            text = repr(widget)
            return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT // 2]}…{text[-_MAX_TEXT // 2 :]}"
    return None
