"""nbclient, with a kernel in this Python, and with the output that a cell gets after its end."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from ezpz_nb.batch import notes

_OVERWRITTEN = re.compile(r"(?m)^.*\r(?=[^\r\n])")  # what a progress bar has drawn over
_OUTPUT_TYPES = ("stream", "display_data", "update_display_data", "clear_output")


class _ThisPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


class Client(NotebookClient):
    def __init__(self, notebook: Any, sockets: str, on_note: Callable[[str], None]) -> None:
        """`sockets` is a private folder: other users of the node cannot reach a kernel there."""
        manager = AsyncKernelManager(
            kernel_spec_manager=_ThisPython(),
            transport="ipc",
            ip=f"{sockets}/kernel",
            connection_file=f"{sockets}/kernel.json",
        )
        super().__init__(notebook, manager, timeout=None, startup_timeout=300, iopub_timeout=60)
        self.extra_arguments = ["--HistoryManager.hist_file=:memory:"]  # many jobs share one home folder
        self.has_changed = False
        self._on_note = on_note
        self._ended: dict[str, int] = {}  # for each request that has ended, the index of its cell

    async def start(self, environment: dict[str, str]) -> None:
        await self.async_start_new_kernel(env=environment)
        channel: Any = (await self.async_start_new_kernel_client()).iopub_channel
        receive = channel.get_msg

        async def get_msg(timeout: float | None = None) -> dict[str, Any]:
            """nbclient drops output that is not for the running cell, such as a background cell's chart."""
            message: dict[str, Any] = await receive(timeout=timeout)
            index = self._ended.get(message["parent_header"].get("msg_id"))
            if index is not None and message["msg_type"] in _OUTPUT_TYPES:
                self.process_message(message, self.nb.cells[index], index)
            return message

        channel.get_msg = get_msg

    async def evaluate(self, expression: str) -> Any:
        """Evaluate it in the kernel, with no trace in the notebook. Its value must be a literal."""
        assert self.kc
        request = self.kc.execute("", silent=True, store_history=False, user_expressions={"it": expression})
        reply: Any = await self.async_wait_for_reply(request)
        result = reply["content"].get("user_expressions", {}).get("it", reply["content"])
        if "data" not in result:
            raise RuntimeError(
                f"{result.get('ename', 'The kernel refused')}: {result.get('evalue', expression)}"
            )
        return ast.literal_eval(result["data"]["text/plain"])

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        self.has_changed = True
        content = msg["content"]
        if content.get("execution_state") == "idle":
            self._ended[msg["parent_header"]["msg_id"]] = cell_index
        if msg["msg_type"] == "display_data" and notes.kind_of(content):
            self._on_note(content["data"]["text/plain"])
        return super().process_message(msg, cell, cell_index)

    def output(self, outs: list[Any], msg: dict[str, Any], display_id: str | None, cell_index: int) -> Any:
        """Join text as it comes, since a night's worth would be a million outputs."""
        added = super().output(outs, msg, display_id, cell_index)
        if not added or added.output_type != "stream":
            return added
        if len(outs) < 2 or outs[-2].get("name") != added.name:
            return added
        outs.pop()
        earlier = outs[-1]
        done, newline, line = earlier.text.rpartition("\n")
        earlier.text = done + newline + _OVERWRITTEN.sub("", line + added.text)
        return earlier
