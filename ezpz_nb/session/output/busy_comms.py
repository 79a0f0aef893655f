"""Answers a page's messages to our widgets at once, also while a cell is busy.

A widget's messages wait in the kernel's queue behind the cell. ipykernel 7 first reads each message's header
on a separate thread, so this module answers them there, and the kernel skips them when their turn comes.
It does so between cells too, since a message may be queued behind a cell that has not begun.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]

_MANAGER = "jupyter.widget.control"  # where a page asks for the state of all widgets
_WIDGET = "jupyter.widget"


def answer_early(kernel: Any, is_ours: Callable[[str], bool]) -> None:
    """Serve the page's widget manager, and the comms whose ids `is_ours` accepts."""
    if getattr(kernel, "shell_channel_thread", None) is not None:
        _answers_of(kernel).serve(is_ours)


class _EarlyAnswers:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._tests: frozenset[Callable[[str], bool]] = frozenset()  # of whether a comm is ours
        self._managers: deque[str] = deque(maxlen=16)
        self._answered: set[str] = set()  # the ids of messages that are still in the kernel's queue
        self._sender: Any = None  # the identities of the message that is being read
        self._feed_identities = kernel.session.feed_identities
        self._deserialize = kernel.session.deserialize
        self._should_handle = kernel.should_handle
        kernel.session.feed_identities = self._note_sender
        kernel.session.deserialize = self._deserialize_and_answer
        kernel.should_handle = self._should_handle_unless_answered

    def serve(self, is_ours: Callable[[str], bool]) -> None:
        self._tests |= {is_ours}

    def _note_sender(self, *arguments: Any, **options: Any) -> Any:
        identities, parts = self._feed_identities(*arguments, **options)
        if threading.current_thread() is self._kernel.shell_channel_thread:
            self._sender = identities
        return identities, parts

    def _deserialize_and_answer(self, *arguments: Any, **options: Any) -> Any:
        message = self._deserialize(*arguments, **options)
        is_for_the_queue = (
            threading.current_thread() is self._kernel.shell_channel_thread
            and message["msg_type"] in ("comm_open", "comm_msg", "comm_info_request")
            and not message["header"].get("subshell_id")
        )
        if is_for_the_queue:
            try:
                content = self._kernel.session.unpack(message["content"])
                answer = self._list_widgets if message["msg_type"] == "comm_info_request" else self._answer
                contextvars.copy_context().run(answer, {**message, "content": content})
            except Exception:  # the message must still reach the kernel
                self._kernel.log.exception("ezpz_nb could not answer a widget")
        return message

    def _should_handle_unless_answered(self, stream: Any, message: Message, identities: Any) -> Any:
        if message["msg_id"] in self._answered:
            self._answered.remove(message["msg_id"])
            return False
        return self._should_handle(stream, message, identities)

    def _answer(self, message: Message) -> None:
        content = message["content"]
        comm = content["comm_id"]
        if message["msg_type"] == "comm_open" and content["target_name"] == _MANAGER:
            self._managers.append(comm)
        if not self._is_served(comm, content["data"]):
            return
        # The page knows the echo of its own change by the parent. `set_parent` would move the cell's output.
        self._kernel._shell_parent.set(message)
        self._answered.add(message["msg_id"])
        handle = getattr(self._kernel.comm_manager, message["msg_type"])
        handle(None, None, message)
        self._report_done(message)

    def _list_widgets(self, request: Message) -> None:
        """If the state of all widgets takes over 4 s, the page asks for this list, and then for each."""
        if request["content"].get("target_name") != _WIDGET:
            return
        kernel = self._kernel
        comms = list(kernel.comm_manager.comms.values())
        widgets = {comm.comm_id: {"target_name": _WIDGET} for comm in comms if comm.target_name == _WIDGET}
        self._answered.add(request["msg_id"])
        reply = {"status": "ok", "comms": widgets}
        kernel.session.send(kernel.shell_stream, "comm_info_reply", reply, request, self._sender)
        self._report_done(request)

    def _is_served(self, comm: str, data: Message) -> bool:
        if comm in self._managers or any(is_ours(comm) for is_ours in self._tests):
            return True
        return data.get("method") == "request_state"  # a reloaded page waits for the state of every widget

    def _report_done(self, message: Message) -> None:
        """Publish the status "idle" for the message. Until then, the page holds back the widget's changes.

        JupyterLab and its server leave the kernel's indicator alone if the parent is a `comm_info_request`.
        For other front ends, "busy" follows. The kernel publishes the last "idle" as it skips the message.
        """
        parent = {**message["header"], "msg_type": "comm_info_request"}
        for state in ("idle", "busy"):
            self._kernel.session.send(self._kernel.iopub_socket, "status", {"execution_state": state}, parent)


@functools.cache
def _answers_of(kernel: Any) -> _EarlyAnswers:
    return _EarlyAnswers(kernel)
