"""The IPython shell of a rank. It stores a cell's error for the agent to report, and does not print it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import psutil
from IPython.core import page
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.profiledir import ProfileDir
from IPython.utils import process
from IPython.utils.text import LSString, SList
from traitlets.config import Config

from ezpz_nb.engine.execution import script_modules, scripts, tracebacks
from ezpz_nb.engine.execution.display import Publisher, ResultHook
from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.loops import compiling, hooks
from ezpz_nb.loops.points import SavedFrame
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.system.processes import end_processes

_TIME_MAGIC = re.compile(r"\A(\s*)%%time[ \t]*(?=\n)")


def _is_success(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0) and not is_stop(error)


def is_stop(error: BaseException) -> bool:
    # Python turns an interrupt that compiled code did not expect into a SystemError.
    # Lightning turns one into a SystemExit.
    if isinstance(error, (SystemError, SystemExit)):
        return isinstance(error.__cause__ or error.__context__, KeyboardInterrupt)
    return isinstance(error, KeyboardInterrupt)


# pandas looks for "zmq" in the name of the shell's class to decide that it may use a notebook's width.
class ZMQRankShell(InteractiveShell):
    outbox: Outbox
    interrupts: Interrupts
    error: BaseException | None = None
    _formatted: list[str]
    _script: scripts.Script | None = None
    tracks_loops = False
    # If set, this gives the statements that the next cell runs in place of its own, and their file.
    rest_of_cell: Callable[[], tuple[list[Any], str]] | None = None
    latest_script: scripts.Script | None = None  # of this cell, even if it has ended
    script_arguments: list[str] | None = None
    handed_over: scripts.HandedOver
    _is_new_cell = False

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
        shell.handed_over = scripts.HandedOver(shell.user_ns)
        shell.loop_runner = shell.run_awaiting
        shell.set_hook("show_in_pager", page.as_hook(page.display_page), 99)
        os.environ.update(PAGER="cat", GIT_PAGER="cat")
        return shell

    def execute(self, source: str, number: int) -> BaseException | None:
        """Run a cell under the notebook's cell number, and return what it raised."""
        self.error = None
        self._formatted = []
        self.execution_count = number
        self.displayhook.source = source
        self.latest_script = None
        self._is_new_cell = True
        tracker.forget()
        try:
            self.interrupts.arm()
            try:
                result = self._run_timed_or_not(source)
            finally:
                self.interrupts.armed = False
                tracker.end()
        except KeyboardInterrupt as interrupt:
            return self.error or interrupt
        error = self.error or result.error_before_exec or result.error_in_exec
        return None if _is_success(error) else error

    def _run_timed_or_not(self, source: str) -> Any:
        """`%%time` itself does not keep the text of its cell, so no loop in it could go on."""
        body, is_timed = _TIME_MAGIC.subn(r"\1", source, count=1)
        if not is_timed or not self.tracks_loops:
            return self.run_cell(source)
        results: list[Any] = []
        scope = {"run_the_cell": lambda: results.append(self.run_cell(body))}
        self.find_cell_magic("time")("", "run_the_cell()", local_ns=scope)
        return results[0]

    def run_ast_nodes(self, nodelist: list[Any], cell_name: str, *arguments: Any, **options: Any) -> Any:
        is_outermost, self._is_new_cell = self._is_new_cell, False
        if self.tracks_loops and is_outermost:
            hooks.provide(self.user_ns)
            tracker.begin(cell_name)
            if rest_of_cell := self.rest_of_cell:
                self.rest_of_cell = None
                nodelist, cell_name = rest_of_cell()
                tracker.cell_file = cell_name
            else:
                nodelist = compiling.cell_with_tracking(nodelist, cell_name)
        return super().run_ast_nodes(nodelist, cell_name, *arguments, **options)

    def go_on_with_script(
        self, script: scripts.Script | None, frame: SavedFrame, run: Callable[[], None]
    ) -> None:
        """`script` is the one that was cut off, unless it has come from a snapshot."""
        script = script if script and vars(script.module) is frame.globals else None
        file = frame.place.source.file
        self.script_arguments = frame.arguments or [file]
        outer_script = self._script
        self._script = self.latest_script = script
        try:
            with scripts.as_main(script, file, self.script_arguments, self.user_ns):
                run()
        except SystemExit as error:
            if not _is_success(error):
                raise
        finally:
            self._script = outer_script
            if script:
                self.user_ns.update(script.variables())
                self.handed_over.note(script)

    def is_running_script(self, scope: dict[str, Any]) -> bool:
        return self._script is not None and vars(self._script.module) is scope

    def variables(self) -> dict[str, Any]:
        """Return the variables as they are now, also while `%run` runs a script. Any thread may ask."""
        script = self._script
        return script.over(self.user_ns) if script else self.user_ns

    @contextlib.contextmanager
    def setting_variables(self) -> Iterator[None]:
        """What the block sets in `user_ns` is set in the running script too."""
        if not self._script:
            yield
            return
        self.user_ns.update(self._script.variables())
        before = dict(self.user_ns)
        try:
            yield
        finally:
            changed = {
                name: value
                for name, value in self.user_ns.items()
                if name not in before or before[name] is not value
            }
            vars(self._script.module).update(changed)

    def forget_error(self) -> None:
        """Drop every reference that IPython holds to the frames of an error."""
        self.error = None
        self.last_execution_result = None
        self.InteractiveTB.tb = None
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)

    def format_error(self, error: BaseException) -> str:
        if not self._formatted:
            with tracebacks.shortened(error) as hidden:
                short = (type(error), error, error.__traceback__)
                super().showtraceback(short, tb_offset=0, running_compiled_code=True)
            sys.last_traceback = error.__traceback__
            if hidden:
                packages = ", ".join(name for name, _ in Counter(hidden).most_common(3))
                self._formatted.append(
                    f"{len(hidden)} frames of libraries ({packages}) are hidden: %distributed %tb shows them."
                )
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
        elif isinstance(error, SystemExit):
            # IPython is about to explain how to leave it, but sys.exit() ends only the cell. The filter is
            # set this late because the cell may have turned on every warning, as DDP's join() does.
            warnings.filterwarnings("ignore", "To exit: use")
        self.error = self.error or error
        self._formatted = []

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name != "run":
            return super().run_line_magic(magic_name, line, _stack_depth + 1)
        earlier_error = self.error
        outer_script = self._script
        self.error = None
        try:
            with scripts.fresh_start(self.user_ns):
                result = super().run_line_magic("run", scripts.with_flags_passed_on(line), _stack_depth + 1)
        finally:
            error = self.error
            self.error = earlier_error
            if self._script and self._script is not outer_script:
                self.handed_over.note(self._script)
            self._script = outer_script
        if error is not None:  # raised only now, after IPython has copied the script's variables
            raise error
        return result

    def new_main_mod(self, filename: str, modname: str) -> ModuleType:
        self._script = scripts.Script(os.path.abspath(filename), modname)
        self.latest_script = self._script
        return self._script.module

    def safe_execfile(self, fname: Any, *where: Any, exit_ignore: bool = False, **options: Any) -> None:
        file = os.path.abspath(os.path.expanduser(fname))
        modules = script_modules.of_folder(os.path.realpath(os.path.dirname(scripts.original_of(file))))
        with self._storing_error(exit_ignore, options.pop("raise_exceptions", False)), modules:
            self.script_arguments = scripts.arguments_of(file)
            scripts.run_file(file, where[0], self.tracks_loops)

    def safe_run_module(self, mod_name: str, where: dict[str, Any]) -> None:
        with self._storing_error(), script_modules.of_folder(os.path.realpath("")):
            self.script_arguments = list(sys.argv)
            scripts.run_module(mod_name, where)

    @contextlib.contextmanager
    def _storing_error(self, ignore_exit: bool = False, pass_on: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if pass_on:
                raise
            is_ignored_exit = ignore_exit and type(error) is SystemExit and not is_stop(error)
            if not _is_success(error) and not is_ignored_exit:
                self.error = error

    def init_prompts(self) -> None:
        """Leave `sys.ps1` unset, or Lightning and others would assume that no launcher started this rank."""

    def _showtraceback(self, etype: Any, evalue: BaseException, stb: list[str]) -> None:
        self._formatted = stb

    def show_usage_error(self, exc: Exception) -> None:
        self._formatted = [f"UsageError: {exc}"]

    def _tee(self, channel: str) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return contextlib.nullcontext()  # IPython 9 would store all output in memory

    def run_awaiting(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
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
        """Run a shell command, so that Stop ends both the command and the cell.

        IPython alone carries on with the cell after Stop, or fails if the command had not quite started.
        """
        earlier = psutil.Process().children()
        self.interrupts.delivered = False
        try:
            return run(command)
        finally:
            if self.interrupts.delivered:
                started = set(psutil.Process().children()) - set(earlier)
                end_processes((), started)
                psutil.wait_procs(started, timeout=1)  # or they would stay as zombies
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
