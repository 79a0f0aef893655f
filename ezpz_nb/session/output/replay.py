"""Records the outputs of the JupyterLab cells that use ezpz_nb, for a page that has been reloaded.

JupyterLab shows a cell's output only on the page that ran the cell. views/replay.js shows it on any other.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
_MAX_CELLS = 256
_OUR_MAGICS = ("%distributed", "%ezpz_")
_OUTPUTS = ("stream", "display_data", "execute_result", "error")
_RECORDED = {*_OUTPUTS, "update_display_data", "clear_output", "execute_input", "status"}
_lock = threading.RLock()  # held from recording a message until it is sent
_executions: dict[str, Execution] = {}  # the latest of each cell, by the id of its request


@dataclass(eq=False)
class Execution:
    """One run of a cell, with the outputs that now stand under it."""

    request: Message
    number: int  # in its prompt
    running: bool = True
    changed_at: float = field(default_factory=time.time)
    _outputs: list[Message] = field(default_factory=list)
    _displays: dict[str, list[Message]] = field(default_factory=dict)  # the outputs that have a display id
    _clears_at_next_output: bool = False

    @property
    def id(self) -> str:
        return str(self.request["header"]["msg_id"])

    @property
    def page(self) -> str:
        return str(self.request["header"].get("session"))

    def take(self, kind: str, content: Message) -> None:
        if kind in _OUTPUTS:
            self._add({**content, "output_type": kind})
        elif kind == "clear_output":
            self._clear(content.get("wait", False))
        elif kind == "status" and content["execution_state"] == "idle":
            self.running = False
        else:
            return
        self.changed_at = time.time()

    def update_display(self, content: Message) -> None:
        for output in self._displays.get(_display_id(content), ()):
            output.update(data=content["data"], metadata=content.get("metadata", {}))
            self.changed_at = time.time()

    def describe(self) -> Message:
        """As replay.js reads it."""
        return {
            "id": self.id,
            "page": self.page,
            "cell": _cell_id(self.request),
            "source": self.request["content"].get("code"),
            "number": self.number,
            "running": self.running,
            "outputs": [
                {**output, "text": "".join(output["text"])} if "text" in output else output
                for output in self._outputs
            ],
            "clearsAtNextOutput": self._clears_at_next_output,
        }

    def _clear(self, wait: bool) -> None:
        self._clears_at_next_output = wait
        if not wait:
            self._outputs = []
            self._displays = {}

    def _add(self, output: Message) -> None:
        if self._clears_at_next_output:
            self._clear(wait=False)
        if display_id := _display_id(output):
            self._displays.setdefault(display_id, []).append(output)
        if output["output_type"] != "stream":
            self._outputs.append(output)
        elif self._outputs and self._outputs[-1].get("name") == output["name"]:
            self._outputs[-1]["text"].append(output["text"])
        else:
            self._outputs.append({**output, "text": [output["text"]]})


def is_from_jupyterlab(request: Message) -> bool:
    """JupyterLab's notebooks send these with each cell. VS Code, nbconvert and consoles do not."""
    return {"cellId", "deletedCells"} <= request.get("metadata", {}).keys()


def record(kernel: Any, request: Message, number: int | None) -> None:
    """Record the running cell from now on, even if it has none of our magics, as in automatic mode."""
    is_in_the_cell = threading.current_thread() is threading.main_thread()  # others may hold an old request
    if number is not None and is_in_the_cell:
        listen(kernel.session)
        with _lock:
            _begin(request, number)


@contextlib.contextmanager
def executions() -> Iterator[list[Execution]]:
    """No output is sent inside the block. So a page that is sent these gets each later output just once."""
    with _lock:
        yield list(_executions.values())


@functools.cache
def listen(session: Any) -> None:
    """Record all that the kernel publishes for each cell with one of our magics, its error included."""
    send = session.send
    pid = os.getpid()

    def record_and_send(
        stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *more: Any, **options: Any
    ) -> Any:
        if isinstance(msg_or_type, str):
            kind, body, request = msg_or_type, content, parent
        else:
            kind, body = msg_or_type["header"]["msg_type"], msg_or_type["content"]
            request = msg_or_type["parent_header"]
        # In a forked child, a thread that no longer exists may hold the lock.
        if kind not in _RECORDED or not request or os.getpid() != pid:
            return send(stream, msg_or_type, content, parent, *more, **options)
        with _lock:
            sent = send(stream, msg_or_type, content, parent, *more, **options)
            _take(kind, body, request)
            return sent

    session.send = record_and_send


def _take(kind: str, content: Message, request: Message) -> None:
    """`request` is a whole message, or only its header."""
    if kind == "execute_input":  # running a cell again clears its outputs
        for execution in list(_executions.values()):
            if _cell_id(execution.request) == _cell_id(request):
                del _executions[execution.id]
        if any(magic in content["code"] for magic in _OUR_MAGICS):
            _begin(request, content["execution_count"])
    elif kind == "update_display_data":
        for execution in _executions.values():
            execution.update_display(content)
    elif (request_id := request.get("header", request).get("msg_id")) in _executions:
        _executions[request_id].take(kind, content)


def _begin(request: Message, number: int) -> None:
    if not is_from_jupyterlab(request):
        return
    execution = Execution(request, number)
    _executions.setdefault(execution.id, execution)
    if len(_executions) > _MAX_CELLS:
        del _executions[min(_executions.values(), key=lambda each: each.changed_at).id]


def _cell_id(request: Message) -> str | None:
    return request.get("metadata", {}).get("cellId")


def _display_id(output: Message) -> str:
    return (output.get("transient") or {}).get("display_id", "")
