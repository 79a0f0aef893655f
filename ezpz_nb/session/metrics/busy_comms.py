"""Answers a page's widgets while a cell is busy, so that a reloaded page gets them back.

A widget's messages wait in the queue behind the cell. ipykernel 7 first reads each message's header on a
separate thread, so this module answers them there. The kernel handles them again after the cell, so they
must be safe to repeat.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ezpz_nb.session.output.target import cell_number

_MANAGER = "jupyter.widget.control"  # where a page asks for the state of all widgets


def answer_early(kernel: Any, is_ours: Callable[[str], bool]) -> None:
    """Serve the page's widget manager, and the comms whose ids `is_ours` accepts."""
    reader = getattr(kernel, "shell_channel_thread", None)
    if reader is None:
        return
    session = kernel.session
    deserialize = session.deserialize
    managers: deque[str] = deque(maxlen=16)

    def answer(message: dict[str, Any]) -> None:
        content = session.unpack(message["content"])
        message = {**message, "content": content}
        comm = content.get("comm_id")
        if message["msg_type"] == "comm_open" and content.get("target_name") == _MANAGER:
            managers.append(comm)
            kernel.comm_manager.comm_open(None, None, message)
        elif message["msg_type"] == "comm_msg" and (comm in managers or is_ours(comm)):
            kernel.comm_manager.comm_msg(None, None, message)

    def deserialize_and_answer(*arguments: Any, **options: Any) -> Any:
        message = deserialize(*arguments, **options)
        is_waiting = (
            threading.current_thread() is reader
            and message["msg_type"] in ("comm_open", "comm_msg")
            and not message["header"].get("subshell_id")
            and cell_number() is not None
        )
        if is_waiting:
            try:
                answer(message)
            except Exception:  # the message must still reach the kernel
                kernel.log.exception("ezpz_nb could not answer a widget during a cell")
        return message

    session.deserialize = deserialize_and_answer
