"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import contextlib
import os
import re
import sys
import time
import uuid
from dataclasses import dataclass, field

import psutil
import zmq
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ANSI = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass
class Cell:
    """What a front end has received for one cell."""

    msg_id: str
    messages: list = field(default_factory=list)
    outputs: list = field(default_factory=list)  # as they would stand on the page, updates applied
    reply: dict = None
    idle: bool = False

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def text(self):
        """Everything under the cell as plain text, in order."""
        return ANSI.sub("", "".join(_plain(output) for output in self.outputs))

    @property
    def error(self):
        return ANSI.sub("", "".join(_plain(output) for output in self.outputs if "traceback" in output))

    def stream(self, name):
        return "".join(output["text"] for output in self.outputs if output.get("name") == name)

    def data(self, mime):
        return [output["data"][mime] for output in self.outputs if mime in output.get("data", {})]


def _plain(output):
    if "traceback" in output:
        return "\n".join(output["traceback"]) + "\n"
    if "text" in output:
        return output["text"]
    text = output["data"].get("text/plain", "")
    return text + "\n" if text else ""


class Kernel:
    """`prefix` is a command to start the kernel under, such as `salloc -N2`."""

    def __init__(self, cwd, env=None, python=sys.executable, prefix=(), **manager_options):
        self.manager = KernelManager(**manager_options)
        argv = [*prefix, python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        argv.append("--log-level=ERROR")
        self._mark = uuid.uuid4().hex
        self.manager.start_kernel(cwd=str(cwd), env={**os.environ, **(env or {}), "TEST_KERNEL": self._mark})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.cells = {}
        self.prompts = []
        self.answers = []
        self.allow_stdin = True  # as in a browser; a runner such as nbclient does not allow it

    def send(self, code, stop_on_error=False, cell_id=None):
        content = {
            "code": code,
            "silent": False,
            "allow_stdin": self.allow_stdin,
            "stop_on_error": stop_on_error,
        }
        request = self.client.session.msg(
            "execute_request", content, metadata={"cellId": cell_id} if cell_id else {}
        )
        self.client.shell_channel.send(request)
        cell = Cell(request["header"]["msg_id"])
        self.cells[cell.msg_id] = cell
        return cell

    def wait_until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                latest = "\n---\n".join(cell.text for cell in list(self.cells.values())[-2:])
                raise TimeoutError(f"Not within {timeout} s. The latest cells show:\n{latest}")
            self._receive()

    def wait_for_text(self, cell, text, timeout=60):
        self.wait_until(lambda: text in cell.text, timeout)

    def finish(self, cell, timeout=60):
        self.wait_until(lambda: cell.idle and cell.reply is not None, timeout)
        return cell

    def run(self, code, check=True, timeout=60):
        cell = self.finish(self.send(code), timeout)
        assert cell.ok or not check, cell.text
        return cell

    def fail(self, code, timeout=60):
        cell = self.run(code, check=False, timeout=timeout)
        assert not cell.ok, cell.text
        return cell

    def value(self, expression):
        """Evaluate an expression in the kernel; its repr must be a literal."""
        return ast.literal_eval(self.run(f"print(repr({expression}))").stream("stdout"))

    def interrupt(self):
        self.manager.interrupt_kernel()

    def offspring(self, pid):
        """All that the kernel with this pid has started, also what has left its tree, as the head process does."""
        found = set(psutil.Process(pid).children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if {"ezpz_nb.daemons.head", "--fork-server"}.intersection(
                    process.cmdline()
                ) and process.environ().get("TEST_KERNEL") == self._mark:
                    found.update([process, *process.children(recursive=True)])
        return sorted(found, key=lambda process: process.pid)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())

    def _receive(self):
        channels = (self.client.iopub_channel, self.client.shell_channel, self.client.stdin_channel)
        zmq.select([channel.socket for channel in channels], [], [], 0.01)
        if self.client.iopub_channel.msg_ready():
            self._apply(self.client.get_iopub_msg())
            return
        if self.client.shell_channel.msg_ready():
            reply = self.client.get_shell_msg()
            if reply["parent_header"]["msg_id"] in self.cells:
                self.cells[reply["parent_header"]["msg_id"]].reply = reply["content"]
        if self.client.stdin_channel.msg_ready():
            self.prompts.append(self.client.get_stdin_msg()["content"]["prompt"])
            if self.answers:
                self.client.input(self.answers.pop(0))

    def _apply(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "update_display_data":
            for cell in self.cells.values():
                for output in cell.outputs:
                    if output.get("transient") == content["transient"]:
                        output["data"] = content["data"]
        cell = self.cells.get(message["parent_header"].get("msg_id"))
        if cell is None:
            return
        cell.messages.append(message)
        if kind == "status":
            cell.idle = content["execution_state"] == "idle"
        elif kind == "clear_output":
            cell.outputs.clear()
        elif kind in ("stream", "display_data", "execute_result", "error"):
            cell.outputs.append(dict(content))
