"""The IPython shell of a rank: errors are kept for the agent to report."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import TracebackType
from typing import Any

import psutil
from IPython.core import page
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.profiledir import ProfileDir
from IPython.utils import process
from IPython.utils.text import LSString, SList
from traitlets.config import Config

from ezpz_nb.engine.execution.display import Publisher, ResultHook
from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.system.processes import end_processes


# pandas looks for "zmq" in the name of the shell's class to decide that it may use a notebook's width.
class ZMQRankShell(InteractiveShell):
    outbox: Outbox
    interrupts: Interrupts
    error: BaseException | None = None
    _formatted: list[str]

    @classmethod
    def create(cls, folder: Path, interrupts: Interrupts) -> ZMQRankShell:
        config = Config({"HistoryManager": {"enabled": False}, "Completer": {"use_jedi": False}})
        shell = cls.instance(
            config=config,
            ipython_dir=str(folder),
            profile_dir=ProfileDir(location=str(folder / "ipython")),
            display_pub_class=Publisher,
            displayhook_class=ResultHook,
        )
        shell.interrupts = interrupts
        shell.loop_runner = shell._run_awaiting
        shell.set_hook("show_in_pager", page.as_hook(page.display_page), 99)
        os.environ.update(PAGER="cat", GIT_PAGER="cat")
        return shell

    def execute(self, source: str, number: int) -> BaseException | None:
        """Run a cell under the notebook's cell number, and return what it raised."""
        self.error, self._formatted = None, []
        self.execution_count = number
        self.displayhook.source = source
        try:
            self.interrupts.arm()
            try:
                result = self.run_cell(source)
            finally:
                self.interrupts.armed = False
        except KeyboardInterrupt as interrupt:
            return self.error or interrupt
        return self.error or result.error_before_exec or result.error_in_exec

    def forget_error(self) -> None:
        """Drop every reference that IPython keeps to the frames of an error."""
        self.error = self.last_execution_result = self.InteractiveTB.tb = None
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)

    def format_error(self, error: BaseException) -> str:
        if not self._formatted:
            super().showtraceback((type(error), error, error.__traceback__), running_compiled_code=True)
        return "\n".join(self._formatted)

    def showtraceback(
        self, exc_tuple: tuple[Any, BaseException, TracebackType] | None = None, *_: Any, **__: Any
    ) -> None:
        # Formatting takes up to a second, and can wait until the kernel knows of the failure.
        error = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if error is None:  # %tb
            self._formatted = []
            super().showtraceback()
            print("\n".join(self._formatted))
        self.error = self.error or error
        self._formatted = []

    def _showtraceback(self, etype: Any, evalue: BaseException, stb: list[str]) -> None:
        self._formatted = stb

    def show_usage_error(self, exc: Exception) -> None:
        self._formatted = [f"UsageError: {exc}"]

    def _tee(self, channel: str) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return contextlib.nullcontext()  # IPython 9 would keep all output in memory

    def _run_awaiting(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        loop = get_asyncio_loop()
        task = loop.create_task(coroutine)
        self.interrupts.awaiting = True
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt as interrupt:
            self.error = interrupt
            task.cancel()  # or it would resume in the next cell that awaits
            with contextlib.suppress(asyncio.CancelledError):
                return loop.run_until_complete(task)
            raise
        finally:
            self.interrupts.awaiting = False

    def _stoppable(self, run: Callable[[str], Any], command: str) -> Any:
        """IPython carries on with the cell after Stop, or fails if the command had not quite started."""
        earlier = psutil.Process().children()
        self.interrupts.delivered = False
        try:
            return run(command)
        finally:
            if self.interrupts.delivered:
                started = set(psutil.Process().children()) - set(earlier)
                end_processes((), started)
                psutil.wait_procs(started, timeout=1)  # nobody else would collect their exit statuses
                raise KeyboardInterrupt from None

    def system(self, cmd: str) -> None:  # type: ignore[override]
        self.user_ns["_exit_code"] = self._stoppable(process.system, self.var_expand(cmd, depth=1))

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        output = self._stoppable(process.getoutput, self.var_expand(cmd, depth=depth + 1))
        return SList(output.splitlines()) if split else LSString(output)

    def enable_gui(self, gui: str | None = None) -> None:
        """Figures are inline, which needs no event loop."""

    def ask_exit(self) -> None:
        raise SystemExit

    def set_next_input(self, s: str, replace: bool = False) -> None:
        print(s)

    def set_parent(self, parent: Any) -> None:
        """The engine's kernel calls this."""
